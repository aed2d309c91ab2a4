#!/bin/bash
# 1,000 pairs ping in one daemon and end together. The daemon's peak must stay under 160 MiB.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/../lib.sh"
start_daemon
mkfifo "$tmp/gate"
writers=()
for port in {10000..10999}; do
	krping "server,addr=$ip,port=$port" &
	writers+=($!)
	(: <"$tmp/gate" && krping "client,addr=$ip,port=$port,wait=100,duration=5,validate") &
	writers+=($!)
done
exec 3>"$tmp/gate"
wait "${writers[@]}"
peak=$(awk '/^VmHWM/ { print int($2 / 1024) }' "/proc/$daemon/status")
echo "the peak was $peak MiB"
same "$(grep -c '"state":"passed"' "$mnt/results")" 2000
[ "$peak" -lt 160 ] || fail "2,000 sessions took $peak MiB"
