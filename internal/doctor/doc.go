// Package doctor says what is wrong with a host, or with the link between two.
//
// Looking and judging are apart. host.go and end.go gather facts, link.go finds the far end, and experiments.go tries the link.
// hostcheck.go and diagnose.go turn what those saw into findings, and do no I/O.
//
// An experiment is a series of questions to two agents (agent.go), one at each end. The far one is in the
// listener (listen.go), behind a TCP connection (protocol.go), or in a cluster behind a relay (node.go). There are two kinds:
//
//   - A survey (survey.go) sends packets that nothing repeats, as UDP and as RDMA datagrams, and counts what
//     arrives. So it tells the direction, the flow and the size of what is lost, and no clock decides.
//   - Pings (pings.go) are ordinary krping tests. They show that connections work, and are all that can be done
//     against a server that is no doctor.
package doctor
