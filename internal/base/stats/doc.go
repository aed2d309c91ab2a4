// Package stats keeps the figures of a test, for every tool: its clock, counters, latencies and packets.
package stats
