// Package kdapl is the DAT 1.2 API, in its kernel flavour, over any provider of package verbs. On
// the wire it matches the rdma_cm provider of OpenFabrics DAPL.
//
// # Objects
//
// A [Registry] knows the adapters, and opens one as an [IA], which owns everything else. Memory is
// an [LMR] in a [PZ], and an [RMR] lends part of it to one peer. An [EP] is one end of a connection:
// it connects to a [PSP] or an [RSP], whose owner gets a [CR] to accept or reject. EPs may share an
// [SRQ]. Calls that need the peer return at once, and their outcome is an [Event] on an [EVD], which
// the program waits for, dequeues, or has handed to an [Upcall].
//
// An object that another uses refuses Free. [IA.Close] with [Abrupt] frees them all.
//
// # Errors
//
// Every error carries a [Code], which [errors.Is] matches and [errors.As] extracts. It also matches
// a [syscall.Errno]. A nil or freed object gives [ErrInvalidHandle].
//
// # Concurrency
//
// Every method may be called from any goroutine. Posting and waiting allocate nothing, and a lone
// waiter on an EVD does the I/O of the connections behind it. Calls that make, change or free the
// objects of one IA take turns, but none holds up the others while it waits for a peer.
package kdapl
