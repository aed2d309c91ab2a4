// Package harness is what every tool does alike, so that a test can be straight-line code that reads
// like its protocol. Package stats has the figures that go with it.
//
//   - [Options] are the settings of any session, and the waits that they bound.
//   - A [Scope] frees what a test has made.
//   - A [Stop] decides what a stop means for a test, and a [Standing] for a server with many clients.
//   - [Judge] turns the error with which either has ended into a verdict.
//
// There is one verdict rule, in verdict.go.
package harness
