package dapl

import (
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/kdapl"
)

// A Scope makes DAT objects, and frees them in the reverse order.
type Scope struct{ harness.Scope }

// CreatePZ makes a PZ that lasts as long as the scope.
func (s *Scope) CreatePZ(ia *kdapl.IA) (*kdapl.PZ, error) {
	pz, err := ia.CreatePZ()
	if err == nil {
		s.Add(pz.Free)
	}
	return pz, err
}

// A Buffer is a whole LMR.
type Buffer struct {
	LMR    *kdapl.LMR
	Bytes  []byte
	Remote kdapl.RemoteSegment
}

// CreateBuffer makes an LMR that lasts as long as the scope. size may be 0.
func (s *Scope) CreateBuffer(pz *kdapl.PZ, size int, privileges kdapl.Privileges) (Buffer, error) {
	lmr, err := pz.CreateLMR(max(size, 1), privileges)
	if err != nil {
		return Buffer{}, err
	}
	s.Add(lmr.Free)
	info, err := lmr.Query()
	return Buffer{LMR: lmr, Bytes: lmr.Bytes()[:size], Remote: info.Remote}, err
}

// Segments returns count segments of size bytes that follow each other from offset.
func (b Buffer) Segments(offset, size, count int) []kdapl.Segment {
	segments := make([]kdapl.Segment, count)
	for i := range segments {
		segments[i] = kdapl.Segment{LMR: b.LMR, Offset: offset + i*size, Length: size}
	}
	return segments
}

// All returns the buffer as one segment.
func (b Buffer) All() []kdapl.Segment { return b.Segments(0, len(b.Bytes), 1) }
