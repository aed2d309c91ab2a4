#!/usr/bin/env bash
# A depth or a size that the device cannot have is refused, with the option and the largest value that works.
profiles="default mlx5 bnxt_re irdma cxgb4"
# shellcheck source=scripts/model/lib.sh
. "${0%/*}/lib.sh"

# largest TEST OPTION TOO_MUCH
largest() {
	port=$((port + 1))
	krpingd run "server,addr=$nic,port=$port" >/dev/null 2>&1 &
	exits 1 krpingd run "client,addr=$nic,port=$port,wait=60,$1,count=1,$2=$3" >"$tmp/out" 2>&1
	kill $! 2>/dev/null || true
	wait $! || true
	most=$(grep -m 1 "cannot do $2=$3" "$tmp/out" | grep -o '[0-9]*$') || fail "$(cat "$tmp/out")"
	pair "" "$1,count=1,$2=$most"
}
largest bw txdepth 32768
largest wlat inline 1000

start_daemon
kdapltest -T S -D model0a --background
(kdapltest -T P -D model0a -s "$nic" -p 32768 -i 40000 RW 8) 2>/dev/null || true # as dapltest does, it cuts -p to what the adapter reports
grep -E -e '-p 32768(: the limit of adapter model0a is| is cut to) [0-9]+' "$mnt/kmsg" >/dev/null || fail "-p was cut in silence"
