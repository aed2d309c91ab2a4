package procfs_test

import (
	"context"
	"fmt"
	"log"
	"strconv"
	"sync/atomic"
	"syscall"

	"github.com/krpingd/krpingd/procfs"
)

// After this, `echo 5 > /mnt/demo/total` adds to the number that `cat /mnt/demo/total` shows.
func ExampleMount() {
	var total atomic.Int64
	server, err := procfs.Mount("/mnt/demo", procfs.FixedDir(map[string]procfs.Node{
		"total": procfs.File{
			Snapshot: func() []byte { return fmt.Appendln(nil, total.Load()) },
			Write: func(_ context.Context, line string) error {
				n, err := strconv.ParseInt(line, 10, 64)
				if err != nil {
					return syscall.EINVAL
				}
				total.Add(n)
				return nil
			},
		},
	}), procfs.Options{Name: "demo"})
	if err != nil {
		log.Fatal(err)
	}
	<-server.Done()
	if err := server.Close(); err != nil {
		log.Fatal(err)
	}
}
