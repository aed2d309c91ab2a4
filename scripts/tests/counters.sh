#!/bin/sh
# After N pings of size S, the closing lines have the module's counters. No sleep is needed.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
start_daemon
for size in 1 1000 65535 67108864; do
	echo "server,$at,size=$size,validate,count=3" >"$mnt/krping" &
	echo "client,$at,size=$size,validate,count=3,wait=60" >"$mnt/krping"
	wait $!
	tail -n 2 "$mnt/kmsg" >"$tmp/closing"
	has "$tmp/closing" "^krping: session [0-9]* passed: role=client device=iwarp0 peer=$ip:9999 iterations=3 counters: 96 6 96 6 0 0 0 0$"
	has "$tmp/closing" " passed: role=server .* counters: 96 6 96 6 $((3 * size)) 3 $((3 * size)) 3$"
done
