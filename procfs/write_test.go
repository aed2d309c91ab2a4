package procfs

import (
	"context"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestASignalFailsAWriteUnlessEveryLineRan(t *testing.T) {
	for _, c := range []struct {
		text, ran    string
		signalBefore bool
		want         syscall.Errno
	}{
		{text: "a\n", signalBefore: true, want: unix.ECANCELED},
		{text: "\n", signalBefore: true, want: unix.ECANCELED},
		{text: "stops\nb\n", ran: "stops", want: unix.ECANCELED},
		{text: "finishes\n\nb\n", ran: "finishes", want: unix.ECANCELED},
		{text: "a\nstops\n \n\n", ran: "a|stops"},
		{text: "a\nfinishes\n", ran: "a|finishes"},
		{text: "fails\nb\n", ran: "fails", want: unix.EBADMSG},
	} {
		ctx, signal := context.WithCancelCause(t.Context())
		if c.signalBefore {
			signal(ErrSignaled)
		}
		var ran []string
		// The signal comes during any line with one of these names, which says how that line takes it.
		endings := map[string]error{"stops": ErrSignaled, "finishes": nil, "fails": unix.EBADMSG}
		h := &handle{file: File{Write: func(_ context.Context, line string) error {
			ran = append(ran, line)
			err, signaled := endings[line]
			if signaled {
				signal(ErrSignaled)
			}
			return err
		}}}
		testenv.Equal(t, "the errno of "+c.text, h.run(ctx, new(splitter).split([]byte(c.text))), c.want)
		testenv.Equal(t, "the lines that ran", strings.Join(ran, "|"), c.ran)
		signal(nil)
	}
}
