// Package ibverbs provides the kernel's RDMA devices (InfiniBand, RoCE and iWARP) through
// rdma-core's libibverbs and librdmacm.
//
// Building it needs cgo, those libraries' headers, and the build tag ibverbs. The libraries themselves are loaded at
// run time, once the kernel has a device. Without the tag or the libraries it still lists the devices, each with an
// error that says what is missing.
//
// User space has no fast registration and no local DMA key. Windows and invalidation are there if
// the device has type 2 windows.
//
// With the tag, importing this package limits glibc's malloc to one arena (M_ARENA_MAX=1) for the
// whole process, from before main. librdmacm loses track of devices that lie in different arenas.
// Go's own heap is not affected, but other C code that allocates from many threads may be slower.
package ibverbs
