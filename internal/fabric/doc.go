// Package fabric tests every link of a cluster, and names the fewest hosts, ports and links that explain what fails.
//
// A run has these steps, and does all its I/O through a Cluster, so that tests can make one up:
//
//  1. Each host describes itself. Its ports become endpoints, which are grouped in rails (hosts.go, rails.go).
//  2. A sweep tests the pairs of each rail, as many at once as share no endpoint (schedule.go, dispatch.go, sweep.go).
//  3. Each figure is judged against the rest, the bounds and the baseline (judge.go).
//  4. The endpoints and groups that work with nobody else are set apart (isolate.go), and then each pair that is
//     still in doubt is traced to an end or to the link (trace.go). The doctor says why (blame.go).
//  5. The hosts are compared (differ.go), and all of it becomes a report (result.go).
//
// All state belongs to the goroutine of Run. Others only wait for the Cluster.
package fabric
