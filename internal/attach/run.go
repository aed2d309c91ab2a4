package attach

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/session"
)

// ErrNoTree says that a folder is no daemon's.
var ErrNoTree = errors.New("no tree is mounted")

// ReadStatus also tells whether dir is a daemon's tree.
func ReadStatus(dir string) (*Status, error) {
	text, err := os.ReadFile(filepath.Join(dir, StatusFile))
	if _, noUsage := os.Stat(filepath.Join(dir, ".usage")); errors.Is(err, fs.ErrNotExist) && noUsage == nil {
		return nil, fmt.Errorf("the daemon at %s is older than this program: restart it", dir)
	}
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, unix.ENOTDIR), errors.Is(err, unix.ENOTCONN):
		return nil, fmt.Errorf("%w at %s", ErrNoTree, dir)
	case errors.Is(err, fs.ErrPermission):
		return nil, fmt.Errorf("this user may not enter %s: the daemon's --group says who may", dir)
	case err != nil:
		return nil, err
	}
	status := new(Status)
	return status, json.Unmarshal(text, status)
}

const pollEvery = 50 * time.Millisecond

// Run runs a krping command in the daemon at dir. Ending ctx stops the session, and so does the end of this process. show is told
// each Output. The result is final, unless the command has background.
func Run(ctx context.Context, dir, command string, show func(Output)) (result session.Result, err error) {
	folder := filepath.Join(dir, RunFolder, rand.Text())
	written := make(chan error, 1)
	go func() { written <- writeUninterrupted(filepath.Join(folder, RunFile), command) }()
	poll := time.NewTicker(pollEvery)
	defer poll.Stop()
	var verdict error
	for next, isOver, isStopped := 0, false, false; !isOver; {
		select {
		case verdict = <-written:
			isOver = true
		case <-poll.C:
		}
		for { // until it has caught up, which also lets the daemon forget a session that is over
			out, err := readOutput(filepath.Join(folder, strconv.Itoa(next)))
			if err != nil && result.State.IsFinal() {
				return result, nil
			} else if err != nil {
				return result, fmt.Errorf("the daemon at %s has ended", dir)
			}
			show(out)
			result, next = *cmp.Or(out.Now, &result), next+len(out.Events)
			if len(out.Events) == 0 || !isOver {
				break
			}
		}
		if ctx.Err() != nil && result.ID != 0 && !isStopped {
			isStopped = os.WriteFile(filepath.Join(folder, StopFile), []byte(context.Cause(ctx).Error()), 0) == nil
		}
	}
	if result.ID == 0 {
		return result, fmt.Errorf("the daemon did not take the command: %w", verdict)
	}
	return result, nil
}

func readOutput(path string) (out Output, err error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return out, err
	}
	return out, json.Unmarshal(text, &out)
}

// writeUninterrupted leaves the signals to the other threads, since the daemon would stop the session for one that came to its writer.
func writeUninterrupted(path, line string) error {
	runtime.LockOSThread() // and so the thread ends with its mask
	var all unix.Sigset_t
	for i := range all.Val {
		all.Val[i] = ^all.Val[i]
	}
	if err := unix.PthreadSigmask(unix.SIG_BLOCK, &all, nil); err != nil {
		return err
	}
	return os.WriteFile(path, []byte(line+"\n"), 0)
}
