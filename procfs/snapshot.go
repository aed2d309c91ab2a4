package procfs

import (
	"bytes"
	"container/list"
	"hash/maphash"
	"io"
	"sort"
	"sync"
	"syscall"
)

const (
	// snapshotRoom is what the snapshots of all open files may take, beside the largest.
	snapshotRoom = 32 << 20
	// One line in linesPerPiece ends a piece. Its text decides that and not its place, so that
	// a changed line changes one piece.
	linesPerPiece = 32
	// pieceOverhead is about what a piece costs beside its text, and refSize a snapshot's part in one.
	pieceOverhead, refSize = 96, 16
)

// A snapshotStore keeps the content of open files and directories, each piece of it once.
type snapshotStore struct {
	seed maphash.Seed

	mu            sync.Mutex
	pieces        map[string]*piece
	used, largest int64
	// byUse has the snapshot that was read last in front.
	byUse list.List
	turns map[string]*turn
}

type piece struct {
	text string
	refs int
}

// A turn lets one caller at a time make the content of a path, or a crowd would hold a copy each.
type turn struct {
	sync.Mutex
	callers int
}

// A snapshot is content as it was. The store's lock guards it.
type snapshot struct {
	store *snapshotStore
	size  int64
	refs  []pieceRef
	// use is nil once the snapshot has been dropped.
	use *list.Element
}

type pieceRef struct {
	*piece
	end int64
}

func newSnapshotStore() *snapshotStore {
	return &snapshotStore{seed: maphash.MakeSeed(), pieces: map[string]*piece{}, turns: map[string]*turn{}}
}

// take returns a snapshot of a path, which the caller must release.
func (st *snapshotStore) take(path string, content func() []byte) *snapshot {
	defer st.awaitTurn(path)()
	text := content()
	var ends []int
	end := 0
	for line := range bytes.Lines(text) {
		end += len(line)
		if end == len(text) || maphash.Bytes(st.seed, line)%linesPerPiece == 0 {
			ends = append(ends, end)
		}
	}

	st.mu.Lock()
	defer st.mu.Unlock()
	s := &snapshot{store: st, size: int64(len(text)), refs: make([]pieceRef, len(ends))}
	start := 0
	for i, end := range ends {
		s.refs[i], start = pieceRef{st.share(text[start:end]), int64(end)}, end
	}
	s.use = st.byUse.PushFront(s)
	st.largest = max(st.largest, s.size+int64(len(ends))*(pieceOverhead+refSize))
	for st.used > st.largest+snapshotRoom {
		oldest, _ := st.byUse.Back().Value.(*snapshot)
		oldest.drop()
	}
	return s
}

func (st *snapshotStore) awaitTurn(path string) (done func()) {
	st.mu.Lock()
	t := st.turns[path]
	if t == nil {
		t = new(turn)
		st.turns[path] = t
	}
	t.callers++
	st.mu.Unlock()
	t.Lock()
	return func() {
		t.Unlock()
		st.mu.Lock()
		defer st.mu.Unlock()
		t.callers--
		if t.callers == 0 {
			delete(st.turns, path)
		}
	}
}

func (st *snapshotStore) share(text []byte) *piece {
	p := st.pieces[string(text)]
	if p == nil {
		p = &piece{text: string(text)}
		st.pieces[p.text] = p
		st.used += int64(len(text)) + pieceOverhead
	}
	p.refs++
	st.used += refSize
	return p
}

func (s *snapshot) drop() {
	if s.use == nil {
		return
	}
	st := s.store
	for _, ref := range s.refs {
		ref.refs--
		st.used -= refSize
		if ref.refs == 0 {
			delete(st.pieces, ref.text)
			st.used -= int64(len(ref.text)) + pieceOverhead
		}
	}
	st.byUse.Remove(s.use)
	s.refs, s.use = nil, nil
}

func (s *snapshot) release() {
	s.store.mu.Lock()
	defer s.store.mu.Unlock()
	s.drop()
}

func (s *snapshot) Size() int64 { return s.size }

// ReadAt gives ESTALE once the snapshot has been dropped.
func (s *snapshot) ReadAt(into []byte, offset int64) (int, error) {
	s.store.mu.Lock()
	defer s.store.mu.Unlock()
	if s.use == nil && (offset < s.size || offset == 0) {
		return 0, syscall.ESTALE
	} else if s.use != nil {
		s.store.byUse.MoveToFront(s.use)
	}
	n := 0
	for _, ref := range s.refs[sort.Search(len(s.refs), func(i int) bool { return s.refs[i].end > offset }):] {
		start := ref.end - int64(len(ref.text))
		n += copy(into[n:], ref.text[offset+int64(n)-start:])
		if n == len(into) {
			return n, nil
		}
	}
	return n, io.EOF
}
