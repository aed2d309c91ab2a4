#!/usr/bin/env bash
# Two roce0 ends that are far apart exchange offers, and a clean link then loses nothing, whichever has the smaller buffer.
# shellcheck source=scripts/cluster/lib.sh
. "${0%/*}/lib.sh"
if [[ ! ${CLUSTER_DIR:-} ]]; then
	bin=$(dirname "$(command -v krpingd)")
	go build -o "$bin" ./scripts/lab/delay
	AT_ONCE=1 each_in_a_cluster <<<$'root root\nroot nobody\nnobody root'
	exit
fi

ip link set node01 nomaster && ip link set node02 nomaster
delay 5ms node01 node02 >"$tmp/delay" &
await grep -qs forwarding "$tmp/delay"

# A run of packets passes as one here. Only a roce0 that has answered an offer gets any.
on node02 nft -f - <<<'table ip watch { chain in { type filter hook prerouting priority 0; udp dport 4791 meta length > 9000 counter; }; }'
as() { echo "setpriv --reuid $1 krpingd run --json"; }
on node02 exec "$(as "$2")" server,addr=192.0.2.2,port=1,dev=roce0,persist >/dev/null 2>&1 &
for test in bw bw,op=read bw,op=send bw,duplex bw,qps=9; do
	on node01 "$(as "$1")" "client,addr=192.0.2.2,port=1,dev=roce0,wait=60,size=256k,count=27,$test" >"$tmp/report" 2>"$tmp/said" || fail "$(cat "$tmp/said")"
	holds '.transport | .out_of_sequence + .naks_received.sequence == 0 and (.retransmitted == 0 or .timeouts > 0)' # a busy machine can outlast a timeout
done
on node02 nft list ruleset >"$tmp/rules"
has "$tmp/rules" 'packets [1-9]'
