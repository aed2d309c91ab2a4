// Package doctor says what is wrong with a host, or with the link between two hosts.
//
// The check of a link has four stages:
//
//  1. Snapshots. An agent at each end opens the link and describes its host (check.go). Without a cluster, the far
//     agent is in a listener (listen.go), which contact.go must find first.
//  2. The plan. A pure function chooses the next step from the results so far (plan.go).
//  3. Results. Each step calls the two agents, and stores what it has seen (steps.go, results.go). A loss test sends
//     packets that nothing retransmits, as UDP and as RDMA datagrams, and counts those that arrive (losstest.go).
//     Pings are ordinary krping connections (pings.go). They are all that works against a server that is no listener.
//  4. Findings. Pure functions turn the snapshots and the results into a report (diagnose.go, hostcheck.go).
package doctor
