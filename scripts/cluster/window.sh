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

# Each node counts the RoCE packets that it sends and receives.
for node in node01 node02; do
	on "$node" nft -f - <<<'table ip totals { counter sent {}; counter received {};
		chain out { type filter hook postrouting priority 0; udp dport 4791 counter name sent; }
		chain in { type filter hook prerouting priority 0; udp dport 4791 counter name received; }; }'
done
total() { on "$1" nft -j list counter ip totals "$2" | jq '.nftables[].counter.packets | values'; }
all_arrived() { (($(total "$1" sent) > 0 && $(total "$1" sent) == $(total "$2" received))); }

as() { echo "setpriv --reuid $1 krpingd run --json"; }
on node02 exec "$(as "$2")" server,addr=192.0.2.2,port=1,dev=roce0,persist >/dev/null 2>&1 &
for test in bw bw,op=read bw,op=send bw,duplex bw,qps=9; do
	on node01 "$(as "$1")" "client,addr=192.0.2.2,port=1,dev=roce0,wait=60,size=256k,count=27,$test" >"$tmp/report" 2>"$tmp/said" || fail "$(cat "$tmp/said")"
	# A busy machine can outlast a timeout, which causes retransmissions without a loss. The kernel's counts below rule out a loss.
	holds '.transport | .out_of_sequence + .naks_received.sequence == 0 and (.retransmitted == 0 or .timeouts > 0)'
done
on node02 nft list ruleset >"$tmp/rules"
has "$tmp/rules" 'packets [1-9]'

# The link must have delivered every packet, and no socket may have dropped a packet.
await all_arrived node01 node02
await all_arrived node02 node01
for node in node01 node02; do
	on "$node" nstat -aszj UdpInErrors UdpSndbufErrors >"$tmp/report"
	holds '.kernel | .UdpInErrors == 0 and .UdpSndbufErrors == 0'
done
