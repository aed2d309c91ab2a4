// Package gpu opens NVIDIA and AMD GPUs, so that a NIC can be tested on their memory.
//
// It loads libcuda or libamdhip64 at run time, and only on a host whose PCI bus has such a GPU. It needs no toolkit.
// Like package ibverbs, it needs cgo and the build tag ibverbs. Without that tag, no GPU can be opened.
//
// An open GPU uses the primary context of its process, which takes a few hundred megabytes of the GPU's memory.
// A [verbs.GPU] and its buffers may be used on any goroutine.
package gpu
