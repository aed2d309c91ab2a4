package dapltest

import (
	"encoding/binary"
	"fmt"
	"strings"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/kdapl"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// fields returns the words of a message that are not zero, by offset.
func fields(message []byte) map[int]uint32 {
	found := make(map[int]uint32)
	for offset := 0; offset < len(message); offset += 4 {
		if word := binary.LittleEndian.Uint32(message[offset:]); word != 0 {
			found[offset] = word
		}
	}
	return found
}

func TestCommandsHaveDebiansLayout(t *testing.T) {
	for line, want := range map[string][2]map[int]uint32{
		"-T T -s h -D d -n 7 -i 2 -t 3 -w 5 -r -d -P -R LL server RR 48 client SR 32 2 -f server SR 16 -f": {
			{0: 6, 4: 1, 8: 1, 12: 15},
			{
				0: 6, 4: 1, 8: 'h', 264: 2, 268: 3, 272: 5, 280: 1, 284: 1, 292: 1, 296: 7, 304: 'd', 560: 2, 564: 3,
				568: 1, 576: 1, 580: 48, 592: 2, 596: 2, 600: 32, 604: 1, 608: 1, 612: 2, 616: 1, 620: 16, 624: 1,
			},
		},
		"-TP -sh -Dd -i3 -mp RW 64 2": {
			{0: 6, 4: 1, 8: 2, 12: 1},
			{0: 6, 4: 1, 8: 'h', 264: 'd', 528: 1, 532: 3, 536: 0xffffffff, 540: 1, 544: 64, 548: 2, 556: 62000},
		},
		"-T Q -s h -D d -d": {{0: 6, 4: 1, 8: 4}, {0: 'h', 256: 'd', 512: 1, 520: 62000}},
	} {
		a, err := parse(strings.Fields(line))
		testenv.Must(t, err)
		info, body := make([]byte, controlLen), make([]byte, controlLen)
		a.encode(info, body)
		testenv.Equal(t, "the messages of "+line, fmt.Sprint(fields(info), fields(body)), fmt.Sprint(want[0], want[1]))
	}
}

func TestKeyIsInTheReceiversOrder(t *testing.T) {
	key, remote := make([]byte, keyLen), kdapl.RemoteSegment{Context: 0x01020304, Address: 0x05060708090a0b0c}
	encodeKey(key, remote, 0)
	testenv.Equal(t, "the key", fmt.Sprintf("%x", key), "0102030405060708090a0b0c")
	encodeKey(key, remote, 1)
	testenv.Equal(t, "the key", decodeKey(key, 0), remote)
}
