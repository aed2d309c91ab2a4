#!/bin/sh
# Sessions that pass, fail or are killed leave no descriptor or goroutine in the daemon.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
descriptors() { find "/proc/$daemon/fd/" | wc -l; }
back_to() { [ "$(descriptors)" = "$1" ]; }
goroutines() { cut -d ' ' -f 1 "$mnt/.usage"; }
runs_at_most() { [ "$(goroutines)" -le "$1" ]; }

round() {
	krping "server,$at" &
	krping "client,$at,count=2,wait=60"
	wait $!
	refused ECONNREFUSED "" "client,$at,wait=0"
	krping "server,$at" &
	await stats_are "1 listen"
	kill -9 $!
	await stats_are ""
}

start_daemon
round
before=$(descriptors) running=$(goroutines)
for _ in $(seq 10); do round; done
await back_to "$before"
await runs_at_most "$running"
