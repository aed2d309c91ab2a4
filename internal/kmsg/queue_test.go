package kmsg

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
)

const lossNotice = "lines are being lost from the log stream: "

// An output is a queued log's file or pipe. Its writes are stuck until it is released.
type output struct {
	released chan struct{}
	release  func()
	// before is called ahead of each write, which its error fails.
	before func() error

	mu   sync.Mutex
	text strings.Builder
}

func (o *output) Write(text []byte) (int, error) {
	<-o.released
	if err := o.before(); err != nil {
		return 0, err
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.Write(text)
}

func (o *output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.String()
}

type outputKind bool

const file, pipe outputKind = true, false

// withQueue runs a test on a fake clock, so the times that it takes are the code's own limits.
func withQueue(t *testing.T, kind outputKind, test func(t *testing.T, log *Log, out *output)) {
	synctest.Test(t, func(t *testing.T) {
		out := &output{released: make(chan struct{}), before: func() error { return nil }}
		out.release = sync.OnceFunc(func() { close(out.released) })
		queue := NewQueue(out)
		queue.lossless = bool(kind)
		log := New(DefaultSize, func(_ zerolog.Level, _ uint64, line string) error {
			_, err := fmt.Fprintln(queue, line)
			return err
		})
		log.UseQueue(queue)
		t.Cleanup(func() {
			out.release()
			if !queue.closed {
				testenv.Must(t, log.Close(queue))
			}
		})
		test(t, log, out)
	})
}

// flood logs more than a queue takes from one session, and closes the channel when it has.
func flood(log *Log, session uint64) <-chan struct{} {
	done := make(chan struct{})
	go func() {
		defer close(done)
		for i := range floodLines {
			log.Add(zerolog.InfoLevel, session, fmt.Sprintf("flood %93d", i))
		}
	}()
	return done
}

const floodLines = 2 * busyBytes / 100

func isDone(done <-chan struct{}) bool {
	synctest.Wait()
	select {
	case <-done:
		return true
	default:
		return false
	}
}

func timeOf(work func()) time.Duration {
	start := time.Now()
	work()
	return time.Since(start)
}

func TestOnlyARegularFileIsLossless(t *testing.T) {
	regular, err := os.Create(filepath.Join(t.TempDir(), "log"))
	testenv.Must(t, err)
	testenv.CloseLater(t, regular)
	reader, writer, err := os.Pipe()
	testenv.Must(t, err)
	testenv.CloseLater(t, reader)
	testenv.CloseLater(t, writer)
	for out, want := range map[io.Writer]bool{regular: true, writer: false, io.Discard: false} {
		queue := NewQueue(out)
		testenv.Equal(t, "being lossless", queue.lossless, want)
		testenv.Must(t, queue.Close())
	}
}

func TestWithNoQueueEveryCallWaitsForTheSink(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var last string
		log := New(DefaultSize, func(_ zerolog.Level, _ uint64, line string) error {
			time.Sleep(time.Hour)
			last = line
			return nil
		})
		log.Add(zerolog.InfoLevel, 1, "one")
		testenv.Equal(t, "the last line", last, "one")
		log.AddPromptly(zerolog.InfoLevel, 1, "two")
		testenv.Equal(t, "the last line", last, "two")
	})
}

func TestAHealthyOutputHasAPromptLineOnReturn(t *testing.T) {
	for _, kind := range []outputKind{file, pipe} {
		withQueue(t, kind, func(t *testing.T, log *Log, out *output) {
			out.before = func() error {
				time.Sleep(time.Millisecond)
				return nil
			}
			out.release()
			log.Add(zerolog.InfoLevel, 0, "serving")
			testenv.Equal(t, "the output", out.String(), "serving\n")
			log.Add(zerolog.InfoLevel, 1, "listening")
			log.Flush()
			testenv.Equal(t, "the output", out.String(), "serving\nlistening\n")
			<-flood(log, 1)
			testenv.Equal(t, "the line", log.AddPromptly(zerolog.InfoLevel, 1, "passed\n"), `passed\x0a`)
			testenv.Equal(t, "having all that the ring has", out.String() == contentOf(t, log.Ring), true)
		})
	}
}

func TestAStuckFileHoldsUpOnlyTheSessionThatLogsALot(t *testing.T) {
	withQueue(t, file, func(t *testing.T, log *Log, out *output) {
		flooded := flood(log, 1)
		time.Sleep(time.Hour)
		testenv.Equal(t, "the flood's having ended", isDone(flooded), false)

		testenv.Equal(t, "a quiet session's wait", timeOf(func() { log.Add(zerolog.InfoLevel, 2, "listening") }), 0)
		testenv.Equal(t, "the first verdict's wait", timeOf(func() { log.AddPromptly(zerolog.InfoLevel, 2, "passed") }), flushTimeout)
		testenv.Equal(t, "the next verdict's wait", timeOf(func() { log.AddPromptly(zerolog.InfoLevel, 1, "abandoned") }), 0)
		testenv.Contains(t, contentOf(t, log.Ring), "listening\npassed\nabandoned\n")

		out.release()
		<-flooded
		synctest.Wait()
		log.AddPromptly(zerolog.InfoLevel, 3, "stopped")
		testenv.Equal(t, "the lines", strings.Count(out.String(), "\n"), floodLines+4)
		testenv.Equal(t, "having the ring's order", out.String() == contentOf(t, log.Ring), true)
		testenv.Equal(t, "the sessions that are still counted", len(log.queue.bySession), 0)
	})
}

func TestASlowOutputLosesNothingAndDelaysNoVerdictForLong(t *testing.T) {
	for _, kind := range []outputKind{file, pipe} {
		withQueue(t, kind, func(t *testing.T, log *Log, out *output) {
			out.before = func() error {
				time.Sleep(stallTimeout * 9 / 10)
				return nil
			}
			out.release()
			<-flood(log, 1)
			testenv.Equal(t, "the verdict's wait", timeOf(func() { log.AddPromptly(zerolog.InfoLevel, 1, "passed") }), flushTimeout)
			time.Sleep(time.Hour)
			testenv.Equal(t, "the lines", strings.Count(out.String(), "\n"), floodLines+1)
		})
	}
}

func TestAPipeThatNobodyReadsStallsNothing(t *testing.T) {
	withQueue(t, pipe, func(t *testing.T, log *Log, out *output) {
		testenv.Equal(t, "the flood's wait", timeOf(func() { <-flood(log, 1) }), stallTimeout)
		log.AddPromptly(zerolog.InfoLevel, 1, "passed")
		<-flood(log, 2)
		testenv.Equal(t, "the notices", strings.Count(contentOf(t, log.Ring), lossNotice+"nobody is reading"), 1)
		testenv.Fails(t, log.Close(log.queue), errNobodyReads)
		out.release()
		synctest.Wait()
		testenv.Contains(t, out.String(), "\npassed\n")
	})
}

func TestTheQueueOfAStuckFileIsBounded(t *testing.T) {
	withQueue(t, file, func(t *testing.T, log *Log, out *output) {
		line := strings.Repeat("x", 1<<20-1)
		for session := range uint64(maxBytes >> 20) {
			log.AddPromptly(zerolog.InfoLevel, session, line)
		}
		testenv.Equal(t, "having lost a line", log.losing.Load(), false)
		log.AddPromptly(zerolog.InfoLevel, 100, "one too many")
		testenv.Contains(t, contentOf(t, log.Ring), "one too many\nkrpingd: "+lossNotice+"it is too far behind")

		added := make(chan struct{})
		go func() {
			defer close(added)
			log.Add(zerolog.InfoLevel, 101, "waited")
		}()
		testenv.Equal(t, "a quiet session's having found room", isDone(added), false)
		out.release()
		<-added
		testenv.Must(t, log.Close(log.queue))
		testenv.Equal(t, "the size", len(out.String()), maxBytes+len("waited\n"))
	})
}

func TestCloseWaitsForAFile(t *testing.T) {
	withQueue(t, file, func(t *testing.T, log *Log, out *output) {
		log.Add(zerolog.InfoLevel, 0, "ended")
		time.AfterFunc(time.Hour, out.release)
		testenv.Must(t, log.Close(log.queue))
		log.Add(zerolog.InfoLevel, 0, "late")
		testenv.Equal(t, "the output", out.String(), "ended\n")
	})
}

func TestEachRunOfFailedWritesIsReportedOnce(t *testing.T) {
	withQueue(t, file, func(t *testing.T, log *Log, out *output) {
		out.release()
		full, works := func() error { return unix.ENOSPC }, out.before
		for i, before := range []func() error{full, full, works, func() error { panic("in the output") }, works} {
			out.before = before
			log.AddPromptly(zerolog.InfoLevel, 1, fmt.Sprint(i))
		}
		testenv.Equal(t, "the output", out.String(), "2\n4\n")
		testenv.Contains(t, contentOf(t, log.Ring), "0\nkrpingd: "+lossNotice+"no space left on device\n1\n2\n3\n", "panic: in the output")
	})
}

func TestAPanicInTheSinkLosesOnlyItsLine(t *testing.T) {
	log := New(DefaultSize, func(zerolog.Level, uint64, string) error { panic("in the sink") })
	log.Add(zerolog.InfoLevel, 1, "one")
	log.AddPromptly(zerolog.InfoLevel, 1, "two")
	testenv.Contains(t, contentOf(t, log.Ring), "one\n", "panic: in the sink", "two\n")
}

func TestAPipeGetsWholeLines(t *testing.T) {
	long := strings.Repeat("x", pipeBuf) + "\n"
	for text, want := range map[string]string{"a\nb\n": "a\nb\n", "a\n" + long: "a\n", long + "a\n": long, "a": "a"} {
		testenv.Equal(t, "the piece", string(firstLines([]byte(text))), want)
	}
}
