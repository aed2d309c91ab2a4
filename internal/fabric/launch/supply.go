package launch

// Before an agent speaks, the script start.sh has the launcher's streams. This file is the coordinator's side of that
// script: it learns which hosts lack this build of krpingd, and sends them a copy.

import (
	"context"
	"crypto/sha256"
	_ "embed" // for the script
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/build"
	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/rpc"
)

//go:embed start.sh
var startScript string

const (
	reportMarker = "@krpingd-start "
	// maxCopying limits the copies that are under way, so that each gets enough of the coordinator's link to end in time.
	maxCopying = 8
	// Copies load this machine and its link, so a host gets copyingFactor times as long to answer once any copy has begun.
	copyingFactor = 3
)

// A program is this krpingd, as the hosts get it.
type program struct {
	path string
	size int64
	// hash is computed only if some host needs a copy.
	hash      func() (string, error)
	copying   chan struct{}
	hasCopied atomic.Bool
}

func findProgram() (*program, error) {
	path, err := os.Executable()
	if err != nil {
		return nil, err
	}
	info, err := os.Stat(build.Self)
	if err != nil {
		return nil, err
	}
	hash := sync.OnceValues(func() (string, error) {
		sum := sha256.New()
		err := copySelf(sum)
		return fmt.Sprintf("%x", sum.Sum(nil)), err
	})
	return &program{path: path, size: info.Size(), hash: hash, copying: make(chan struct{}, maxCopying)}, nil
}

func copySelf(to io.Writer) error {
	file, err := os.Open(build.Self)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	_, err = io.Copy(to, file)
	return err
}

// isInSharedFolder reports whether every user may write to the folder of a path, or to a folder above it.
func isInSharedFolder(path string) bool {
	for path != "/" {
		path = filepath.Dir(path)
		if info, err := os.Stat(path); err != nil || info.Mode()&0o002 != 0 {
			return true
		}
	}
	return false
}

// script returns start.sh for the host whose name the shell expression gives. It is one compound command, so a shell
// that gets it as input has read all of it before it runs any.
func (p *program) script(name string) string {
	var system unix.Utsname
	_ = unix.Uname(&system) // It cannot fail.
	return fmt.Sprintf("{\nname=%s build=%s path=%s is_path_shared=%t size=%d machine=%s\n%s}\n", name, build.Own(), escape.Word(p.path),
		isInSharedFolder(p.path), p.size, unix.ByteSliceToString(system.Machine[:]), startScript)
}

// A report is what the script on one host has said.
type report struct {
	// done is closed once the script has said whether the host lacks krpingd.
	done  chan struct{}
	lacks bool
}

// takeReport reports whether a line of a launcher's output is the report of a script.
func (p *process) takeReport(line string) bool {
	_, text, _ := strings.Cut(line, reportMarker) // A banner may lack its last newline.
	host, state, _ := strings.Cut(text, " ")
	r := p.reports[host]
	if r != nil && !p.hasReported(host) {
		r.lacks = state == "lacks"
		close(r.done)
	}
	return r != nil
}

func (p *process) hasReported(host string) bool { return isClosed(p.reports[host].done) }

// hasAnswered reports whether the launcher has started the script on that host, even if the script has given up.
func (p *process) hasAnswered(host string) bool {
	return p.hasReported(host) || p.agents[host].IsHeard()
}

// supply takes the scripts of a process from their reports to the hellos of their agents.
// It does nothing if a host has not answered, because srun then passes on no input.
func (l *Launch) supply(p *process, limit time.Duration) {
	reported := func(host string) <-chan struct{} { return p.reports[host].done }
	p.await(l.life, limit, reported)
	if l.program.hasCopied.Load() {
		p.await(l.life, (copyingFactor-1)*limit, reported)
		limit *= copyingFactor
	}
	isNeeded, isComplete := false, true
	for host, r := range p.reports {
		isNeeded = isNeeded || p.hasReported(host) && r.lacks
		if !p.hasAnswered(host) {
			isComplete = false
			p.giveUp(host, limit)
		}
	}
	switch {
	case !isComplete:
		return
	case !isNeeded:
		_, _ = io.WriteString(p.stdin, "0\n") // The reader sees the end of the launcher.
	case !l.takePlace(l.program.copying):
		return
	default:
		l.program.hasCopied.Store(true)
		err := l.program.send(l.life, p.stdin)
		<-l.program.copying
		if err != nil {
			select {
			case <-p.ended: // The launcher's own words say more.
			case <-time.After(endLimit):
			}
			for _, a := range p.agents {
				a.Lose(rpc.LostError{Reason: "a copy of krpingd could not be sent to it: " + err.Error()})
			}
		}
	}
	p.awaitAgents(l.life, limit)
}

// send closes the pipe if ctx ends first.
func (p *program) send(ctx context.Context, pipe *os.File) error {
	hash, err := p.hash()
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = pipe.Close() })()
	defer func() { _ = pipe.SetWriteDeadline(time.Time{}) }()
	to := impatientWriter{pipe}
	if _, err := fmt.Fprintln(to, p.size, hash); err != nil {
		return err
	}
	return copySelf(to)
}

// An impatientWriter gives each write startLimit. A copy may take any time, for as long as it makes progress.
type impatientWriter struct{ pipe *os.File }

func (w impatientWriter) Write(data []byte) (int, error) {
	if err := w.pipe.SetWriteDeadline(time.Now().Add(startLimit)); err != nil {
		return 0, err
	}
	n, err := w.pipe.Write(data)
	if os.IsTimeout(err) {
		err = fmt.Errorf("it has taken nothing for %v", startLimit)
	}
	return n, err
}
