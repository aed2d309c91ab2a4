// Package soft is the part of a software provider that does not depend on its wire protocol:
// regions and keys, work queues, completion queues, and who drives the sockets.
//
// Locks are taken in this order: [QP.Mu], then that of a PD, an SRQ, a CQ or a PolledSocket.
package soft
