#!/usr/bin/env bash
# A timed perftest fails if its path has died before its end, and its limits hold at either end.
# shellcheck source=scripts/cluster/lib.sh
. "${0%/*}/lib.sh"
if [[ ! ${CLUSTER_DIR:-} ]]; then
	printf '%s\n' 'dead '{write_lat,read_lat,send_lat,{send_lat,send_bw}' -c UD'}' -D 1' 'sound write_bw -n 10 -w 9999999' | each_in_a_cluster
	exit
fi

[[ $1 == sound ]] || rule node02 "udp dport 4791 numgen inc mod 100000000 > 6 drop"
on node02 exec krpingd perftest "${@:2}" --timeout 3 --json >"$tmp/report" 2>/dev/null &
exits 1 on node01 krpingd perftest "${@:2}" --timeout 3 --wait 60 192.0.2.2 >"$tmp/log" 2>&1
exits 1 wait $!
holds '.state == "failed"'
[[ $* != *UD* ]] || holds '.lost > 0 or (.error | test("lost"))'
echo "ok - $*"
