// Package verbs is RDMA for Go: reliable connections over which one end sends messages to the
// other, or reads and writes its memory. A provider, such as package iwarp, supplies the [Device].
//
// # Objects
//
// A [PD] (protection domain) owns keys. Registering memory in it gives an [MR], whose [Key] lets
// local work use that memory and, given the rights, lets a peer reach it. A [QP] (queue pair) is
// one end of a connection. Work posted to a QP finishes as a [Completion] on a [CQ], which any
// number of QPs may share. Close objects in the reverse order of their making: one that is still
// in use refuses with EBUSY.
//
// # Connecting
//
// The active end calls [Device.Resolve] and [QP.Connect]. The passive end calls [Device.Listen],
// takes a [Request] and accepts or rejects it. Post receives first: on iWARP a Send that finds no
// receive ends the connection. A QP serves one connection, or one attempt at it. Ends that
// have another way to talk can use [QP.Prepare] and [QP.ConnectTo] instead.
//
// # Ordering
//
// Work starts and completes in the order posted. When a Send arrives, every Write before it is in
// place. Work behind a Read may start before the Read ends, unless it has the [Fence] flag. The
// completion of a Send or a Write frees its buffers, and does not prove that the data arrived.
//
// Memory belongs to the device from the post until the completion. Read what a peer wrote only
// after the completion of a Send that followed it, or after [QP.AwaitByte].
//
// # Errors
//
// Every failed completion ends the connection. Work that is outstanding then, or posted later,
// completes as [Flushed], and [QP.Err] tells the cause.
//
// Errors match a [syscall.Errno] under [errors.Is], as those of rdma-core do. A wait that its
// context ends returns the context's cause.
//
// # Concurrency and compatibility
//
// Every method may be called from any goroutine. Posting, polling and waiting allocate nothing.
// Like [testing.TB], the interfaces here can be implemented only by this module, and may gain
// methods; embed one to wrap it.
package verbs
