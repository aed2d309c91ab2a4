// Package fabric tests every link of a cluster, and names the fewest hosts, ports and links that explain what fails.
//
// A run has five stages. The second and the third alternate, because each round is planned from the results so far.
//
//  1. Snapshots. Each host's snapshot gives its endpoints, which are grouped in rails (describe.go, hosts.go, place.go).
//  2. The plan. A rail with several leaves first gets a survey of its switches (chart.go, switches.go, slowlinks.go,
//     culprits.go). The first round of pairs is a sweep of all of them (schedule.go). Later rounds separate the groups
//     that work with nobody else (isolate.go), and trace each suspect pair to one of its ends or to the link (trace.go).
//     All of that is repeated for each further traffic class (classes.go).
//  3. Results. As many pairs are measured at once as share no endpoint (dispatch.go, sweep.go, measure.go). A suspect pair
//     is retested alone, and examined by the doctor (retest.go). Every failure is kept, whatever its retest shows (history.go).
//  4. Loads, if the user asks for them (load.go). Each round is planned (loadplan.go), measured (loadpoll.go), added up
//     (loadsums.go) and judged (loadfigures.go, loadjudge.go, loadblame.go). Gentle pings run all the time (watches.go),
//     and show outages (outages.go).
//  5. Findings. Each figure is compared with the rest, the bounds, the baseline and the ports' rates (judge.go, speed.go).
//     blame.go, differ.go, missing.go and lost.go word the findings. coverage.go reports what was not tested,
//     earlier.go compares the findings with an earlier report, and result.go makes the report.
//
// Only the methods of run do I/O, and they do it through a Cluster, so that a test can make a cluster up.
// All state belongs to the goroutine of Run.
package fabric
