package kmsg

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/rs/zerolog"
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
				ring.Add(fmt.Sprint("line ", added))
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
			} else if next++; line != fmt.Sprintln("line", next-1) {
				t.Fatalf("got %q as line %d", line, next-1)
			}
		}
		if next != added {
			t.Fatalf("accounted for %d of %d lines", next, added)
		}
	})
}

func TestTextCannotForgeALine(t *testing.T) {
	const want = `é\x0akrping: passed\x1b[2J\xff\xe2\x80\xae`
	var stream bytes.Buffer
	log := New(&stream, JSON)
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
	log := New(&stream, Text)
	log.Add(zerolog.InfoLevel, 0, "krpingd: one")
	log.Add(zerolog.DebugLevel, 12345678, "two")
	testenv.Contains(t, stream.String(), "Z INF krpingd: one\n", "Z DBG [12345678] two\n")
}
