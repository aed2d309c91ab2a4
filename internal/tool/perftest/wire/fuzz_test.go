package wire

import (
	"net/netip"
	"reflect"
	"testing"
)

func comesBack[T any](t *testing.T, item []byte, parse func([]byte) (T, error), encode func(T) []byte) {
	first, err := parse(item)
	if err != nil {
		return
	}
	if second, err := parse(encode(first)); err != nil || !reflect.DeepEqual(first, second) {
		t.Fatalf("%q is %+v, which comes back as %+v and %v", item, first, second, err)
	}
}

func FuzzItems(f *testing.F) {
	keys := Keys{LID: 1, Reads: 16, QPN: 0x11, PSN: 0xa07c74, RKey: 0x238, Addr: 0x5603a48ee000, GID: netip.MustParseAddr("::ffff:192.0.2.3")}
	for _, seed := range [][]byte{
		Own.Encode(), EncodeSize(4096), EncodeMTU(1024), keys.Text(), Keys{}.Text(), keys.Binary(Own), keys.Binary(Oldest),
		Report{Size: 2, Peak: 1}.Encode(), Parameters{MaxReads: 16, Extras: &Extras{ID: 7}}.Encode(), CountFrame(Arrived, 9).Encode(),
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, item []byte) {
		comesBack(t, item, ParseSize, EncodeSize)
		comesBack(t, item, ParseMTU, EncodeMTU)
		comesBack(t, item, ParseText, Keys.Text)
		comesBack(t, item, ParseReport, Report.Encode)
		comesBack(t, item, ParseParameters, Parameters.Encode)
		for _, peer := range []Version{Oldest, Own} {
			comesBack(t, item, func(b []byte) (Keys, error) { return ParseBinary(b, peer) }, func(k Keys) []byte { return k.Binary(peer) })
		}
		if v, err := ParseVersion(item); err == nil && (v < Oldest || !MayStartVersion(item)) {
			t.Fatalf("%q is version %v", item, v)
		}
		if frame, length, _ := CutFrame(item); length > 0 && string(frame.Encode()) != string(item[:length]) {
			t.Fatalf("%q is %+v", item, frame)
		}
	})
}
