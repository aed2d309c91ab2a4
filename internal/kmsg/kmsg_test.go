package kmsg

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// However a reader keeps up, it sees each line in order or is told how many it missed.
func TestEveryLineIsShownOrCounted(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const limit = 320
		ring := NewRing(limit)
		view, added := ring.View(), 0
		var text []byte
		for _, burst := range rapid.SliceOf(rapid.IntRange(0, 200)).Draw(t, "bursts") {
			for range burst {
				ring.Add(zerolog.InfoLevel, fmt.Sprint("line ", added))
				added++
			}
			more, err := io.ReadAll(io.NewSectionReader(view, int64(len(text)), 1<<20))
			text = append(text, more...)
			if err != nil || len(more) > limit+80 || view.Size() != int64(len(text)) {
				t.Fatalf("read %d bytes of %d: %v", len(more), view.Size(), err)
			}
		}
		next := 0
		for line := range strings.Lines(string(text)) {
			var dropped int
			if _, err := fmt.Sscanf(line, "krpingd: %d lines dropped", &dropped); err == nil {
				next += dropped
				continue
			}
			if line != fmt.Sprintln("line", next) {
				t.Fatalf("got %q as line %d", line, next)
			}
			next++
		}
		if next != added {
			t.Fatalf("accounted for %d of %d lines", next, added)
		}
	})
}

func TestTextCannotForgeALine(t *testing.T) {
	const want = `é\x0akrping: passed\x1b[2J\xff\xe2\x80\xae`
	var stream bytes.Buffer
	log := New(DefaultSize, Stream(&stream, JSON))
	log.Add(zerolog.ErrorLevel, 7, "é\nkrping: passed\x1b[2J\xff\u202e")

	text, err := io.ReadAll(io.NewSectionReader(log.Ring.View(), 0, 1000))
	testenv.Must(t, err)
	testenv.Equal(t, "the ring", string(text), want+"\n")

	type record struct {
		Level, Message string
		Session        int
	}
	var got record
	testenv.Must(t, json.Unmarshal(stream.Bytes(), &got))
	testenv.Equal(t, "the record", got, record{Level: "error", Message: want, Session: 7})
}

func TestTextFormat(t *testing.T) {
	var stream bytes.Buffer
	log := New(DefaultSize, Stream(&stream, Text))
	log.Add(zerolog.InfoLevel, 0, "krpingd: one")
	log.Add(zerolog.DebugLevel, 12345678, "two")
	testenv.Contains(t, stream.String(), "Z INF krpingd: one\n", "Z DBG [12345678] two\n")
}

func contentOf(t *testing.T, ring *Ring) string {
	text, err := io.ReadAll(io.NewSectionReader(ring.View(), 0, 1<<30))
	testenv.Must(t, err)
	return string(text)
}

func TestATinyRingCanBeRead(t *testing.T) {
	ring := NewRing(1)
	ring.Add(zerolog.InfoLevel, "first")
	ring.Add(zerolog.InfoLevel, "second")
	testenv.Equal(t, "the ring", contentOf(t, ring), string(droppedNotice(1))+"second\n")
}

func TestClearingKeepsWhatCameAfterTheRead(t *testing.T) {
	ring := NewRing(160)
	for i := range 30 {
		ring.Add(zerolog.InfoLevel, fmt.Sprint("line ", i))
	}
	testenv.Contains(t, string(ring.Records()), " lines dropped", "\n29 ", " line 29\n")
	ring.ClearBefore(29)
	ring.ClearBefore(3) // a slower reader's, which brings nothing back
	testenv.Equal(t, "the content", contentOf(t, ring), "line 29\n")
	ring.ClearBefore(30)
	testenv.Equal(t, "the records", string(ring.Records()), "")
	ring.Add(zerolog.InfoLevel, "new")
	testenv.Equal(t, "the content", contentOf(t, ring), "new\n")
}

func TestAViewHoldsNoText(t *testing.T) {
	ring := NewRing(64 << 10)
	line, first := strings.Repeat("x", 1023), make([]byte, 1)
	add := func(lines int) {
		for range lines {
			ring.Add(zerolog.InfoLevel, line)
		}
	}
	add(64)
	view := ring.View()
	_, err := view.ReadAt(first, 0)
	testenv.Must(t, err)
	add(64)
	_, err = view.ReadAt(first, 0) // which new readers no longer get
	testenv.Must(t, err)
	add(64)
	_, err = view.ReadAt(first, 0)
	testenv.Fails(t, err, unix.EPIPE)
	testenv.Equal(t, "the chunks that are kept", len(ring.behind)+len(ring.chunks) <= 2*chunksInRing+1, true)
}
