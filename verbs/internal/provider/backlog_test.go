package provider

import (
	"runtime"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestABacklogRefusesTheNewestAndLosesNone(t *testing.T) {
	ctx := testenv.Context(t)
	b := NewBacklog[int](ctx, 3)
	for request := range 4 {
		testenv.Equal(t, "being taken", b.Offer(request), request < 3)
	}
	oldest, err := b.Next(ctx)
	testenv.Must(t, err)
	testenv.Equal(t, "the oldest", oldest, 0)

	waiting, err := b.Close()
	if err != nil || !slices.Equal(waiting, []int{1, 2}) {
		t.Errorf("Close gave %v and %v, want 1 and 2", waiting, err)
	}
	testenv.Equal(t, "being taken after the close", b.Offer(4), false)
	_, err = b.Next(ctx)
	testenv.Fails(t, err, unix.EINVAL, "the listener is closed")
	_, err = b.Close()
	testenv.Fails(t, err, unix.EINVAL)
}

func TestAnEmptyBacklogHoldsNoRoomForRequests(t *testing.T) {
	testenv.NeedExactAllocations(t)
	ctx := testenv.Context(t)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	b := NewBacklog[*int](ctx, 1<<20)
	runtime.ReadMemStats(&after)
	if grown := after.TotalAlloc - before.TotalAlloc; grown > 1<<20 {
		t.Errorf("it took %d bytes", grown)
	}
	testenv.Equal(t, "being taken", b.Offer(nil), true)
}
