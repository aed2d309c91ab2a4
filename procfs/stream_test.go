package procfs

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestAStreamCarriesBothDirectionsAtOnceAndEndsWithItsOpener(t *testing.T) {
	testenv.NeedFUSE(t)
	ended := make(chan struct{})
	server, err := Mount(t.TempDir(), FixedDir(map[string]Node{"stream": Stream(func(ctx context.Context, conn io.ReadWriteCloser) {
		defer close(ended)
		_, _ = fmt.Fprintln(conn, Writer(ctx))
		_, _ = io.Copy(conn, conn)
	})}), Options{})
	testenv.Must(t, err)
	testenv.CloseLater(t, server)
	path := filepath.Join(server.Dir(), "stream")
	_, err = unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	testenv.Fails(t, err, unix.EACCES)

	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC, 0)
	testenv.Must(t, err)
	file, long, written := os.NewFile(uintptr(fd), path), strings.Repeat("x", 1<<20)+"\n", make(chan error)
	go func() {
		_, err := file.WriteString(long)
		written <- err
	}()
	reader := bufio.NewReader(file)
	for _, want := range []string{fmt.Sprintln(os.Geteuid()), long} {
		got, err := reader.ReadString('\n')
		testenv.Must(t, err)
		testenv.Equal(t, "the line being whole", got == want, true)
	}
	testenv.Must(t, <-written)
	testenv.Must(t, file.Close())
	<-ended
}
