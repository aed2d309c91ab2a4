#!/usr/bin/env bash
# What the NIC is asked to do: inline data, few completions, lists of requests, and relaxed ordering where no byte is watched.
profiles=mlx5
# shellcheck source=scripts/model/lib.sh
. "${0%/*}/lib.sh"
export MODELNIC_REPORT=1

# asked AWK_CONDITION
asked() {
	awk -F '[ =]' "/modelnic: posts/ { posts = \$3; requests = \$5; signaled = \$7; inline = \$9; ok = $1 } END { exit !ok }" "$tmp/client.log" ||
		fail "not $1: $(cat "$tmp/client.log")"
}
pair "" bw,size=8,count=64000
asked 'requests >= 64000 && inline >= 64000 && posts < requests / 8 && signaled < requests / 8'
has "$tmp/server.log" relaxed=1
pair "" bw,size=8,count=64000,inline=0
asked 'inline == 0'
pair "" wlat,size=220,count=1000
asked 'inline >= 1000'
lacks "$tmp/server.log" relaxed=1
pair "" bw,validate,count=1000
lacks "$tmp/server.log" relaxed=1
pair "" rlat,count=1000
asked 'signaled >= 1000'
holds "$tmp/client" '.iterations == 1000 and (.latency_us | .min > 0 and .min <= .p50 and .p50 <= .max)'

pair "" count=1,mtu=1024,tos=106
same "$(grep -c 'path mtu=1024 class=106' "$MODELNIC_TRACE")" 2
holds "$tmp/server" '.path.mtu == 1024'
pair tos=106 count=1,tos=0
traced 'path mtu=4096 class=106'
traced 'set tos=0'

MODELNIC_OUT_OF_ORDER=200 pair "" wlat,size=4k,validate,count=20
cat "$tmp"/{server,client}.log >"$tmp/out"
has "$tmp/out" "out of order"
