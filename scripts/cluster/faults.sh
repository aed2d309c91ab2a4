#!/usr/bin/env bash
# Each fault is made for real, at either end, on each software device and over each family. The doctor must give
# its cause and no other: with a listener and, where the row says so, against a plain server.
# shellcheck disable=SC2317
# shellcheck source=scripts/cluster/lib.sh
. "${0%/*}/lib.sh"

# The fault, its causes, its devices, and what answers.
table="\
healthy          none                      roce0,iwarp0 listener,server
switch_mtu       mtu_black_hole            roce0,iwarp0 listener,server
large_one_way    mtu_black_hole            roce0,iwarp0 listener
host_mtu         mtu_mismatch              roce0,iwarp0 listener
route_mtu        mtu_mismatch              roce0,iwarp0 listener
loss             loss                      roce0,iwarp0 listener,server
rare_loss        loss                      roce0,iwarp0 listener
heavy_loss       loss                      roce0,iwarp0 listener
large_loss       loss                      roce0,iwarp0 listener
hopeless_loss    loss                      roce0,iwarp0 listener
rdma_loss        loss                      roce0,iwarp0 listener
firewall         blocked                   roce0,iwarp0 listener,server
link_down        unreachable               roce0,iwarp0 listener
deaf             unreachable               roce0,iwarp0 listener
deaf_with_via    one_way                   roce0,iwarp0 listener
unplugged_nic    wrong_interface           roce0,iwarp0 listener
bad_member       bad_path                  roce0,iwarp0 listener,server
narrow_member    bad_path                  roce0,iwarp0 listener
bit_flips        corruption                roce0,iwarp0 listener
other_transport  gid_mismatch              roce0,iwarp0 listener
slow             none                      roce0,iwarp0 listener
hole_and_loss    loss+mtu_black_hole       roce0,iwarp0 listener
mtu_and_firewall blocked+mtu_mismatch      roce0,iwarp0 listener"

if [[ ! ${CLUSTER_DIR:-} ]]; then
	while read -r fault causes devices peers; do
		eval "printf '%s\n' '$fault $causes '{$devices}' '{$peers,}' '{node01,node02}' '{4,6}" | awk 'NF == 6'
	done <<<"$table" | each_in_a_cluster
	exit
fi

fault=$1 causes=$2 device=$3 peer=$4 node=$5
use_family "$6"
from=${net}1 to=${net}2 check=true flags=()
way="from $from to $to" listener_flags=(--device "$device")
[[ $node == node02 ]] || way="from $to to $from"
rdma="udp dport 4791"
[[ $device == roce0 ]] || rdma="tcp $([[ $node == node01 ]] && echo s || echo d)port { 9998, 9999 }"
says() { check+=" and (.findings[0].text | test(\"$1\"))"; }
rate_is() { [[ $peer == server ]] || check+=" and (.findings[] | select(.cause == \"loss\") | .loss_rate > $1 and .loss_rate < $2)"; }

healthy() { check='.verdict == "passed"'; }
switch_mtu() {
	send_single_packets
	ip link set "$node" mtu 1500
	[[ $peer == server ]] || check='(.findings[0].largest_packet | . >= 1500 and . <= 1504)' # a veth leaves room for a VLAN tag
	[[ $peer == listener && $device == iwarp0 ]] || says "1024 bytes.*2048"
}
large_one_way() {
	rule "$node" "meta length > 3000 drop"
	check='.findings[0].largest_packet == 3000' && says "$way"
}
host_mtu() { on "$node" ip link set eth0 mtu 1500 && says "1500"; }
route_mtu() { on "$node" ip route add "$([[ $node == node01 ]] && echo "$to" || echo "$from")" dev eth0 mtu 4000 && says "only 4000"; }
loss() {
	send_single_packets
	rule "$node" "numgen random mod 100 == 0 drop"
	rate_is 0.003 0.03
	if [[ "$device $peer $node" == "iwarp0 server node01" ]]; then # TCP counts only what it sends again itself
		causes=none check='any(.checks[]; test("cannot count the other direction"))'
	fi
}
rare_loss() { rule "$node" "numgen inc mod 1000 == 999 drop" && rate_is 0.0003 0.003; }
heavy_loss() { rule "$node" "numgen random mod 10 == 0 drop" && rate_is 0.02 0.3; }
large_loss() { rule "$node" "meta length > 2000 numgen random mod 20 == 0 drop"; }
hopeless_loss() { rule "$node" "numgen inc mod 3 == 2 drop" && rate_is 0.2 0.5; }
rdma_loss() { rule "$node" "$rdma numgen inc mod 100 == 99 drop" && rate_is 0.003 0.03 && says "[0-9]\\\\) $way"; }
firewall() {
	rule "$node" "$rdma drop"
	[[ $device == iwarp0 || $peer == server ]] || says "$way"
}
link_down() { ip link set "$node" down; }
deaf() { rule "$node" drop; }
deaf_with_via() {
	deaf
	flags=(--via node02)
	if [[ $bits == 64 ]]; then # the management network needs the family too
		for n in 1 2; do on "node0$n" ip addr add "2001:db8:1::$n/64" dev mgmt0 nodad; done
		flags=(--via 2001:db8:1::2)
	fi
	if [[ $node == node01 ]]; then says "pass from $from"; else says "pass from $to"; fi
}
unplugged_nic() {
	on "$node" "ip link add eth1 mtu 9000 type veth peer name loose; $(add_address 9 eth1) metric 2000; ip link set eth1 up"
	if [[ $node == node01 ]]; then flags=(--src "${net}9"); else to=${net}9; fi
	if [[ $bits == 64 ]]; then # IPv6 does not answer for another interface, unless its peers remember that it did
		for n in 1 2; do on "node0$n" ip neigh add "${net}9" dev eth0 lladdr "$(on "$node" cat /sys/class/net/eth0/address)" nud stale; done
	fi
	check=".findings[0].hosts == [\"$node\"]" && says "eth1 on $node, which has no link"
}
bad_member() { rule "$node" "th sport != 4791 jhash th sport . th dport mod 3 seed 1 == 0 drop"; }
narrow_member() { rule "$node" "meta length > 1600 jhash th sport . th dport mod 4 seed 1 == 0 drop" && says "smaller MTU"; }
bit_flips() { rule "$node" "$rdma meta length > 1000 numgen inc mod 20 == 0 @th,4000,8 set 0x55"; }
other_transport() { listener_flags=(--device "$([[ $device == roce0 ]] && echo iwarp0 || echo roce0)"); }
slow() { tc qdisc add dev "$node" root tbf rate 20mbit burst 20k limit 60k; }
hole_and_loss() { switch_mtu && check=true && loss; }
mtu_and_firewall() { host_mtu && check=true && firewall; }

$fault
if [[ $peer == listener ]]; then
	start_listener "${listener_flags[@]}"
else
	on node02 exec krpingd run "server,persist,dev=$device,addr=$to,port=9999" >/dev/null 2>&1 &
	await on node02 "ss -Hlntu | grep -qE ':(4791|9999)\b'"
fi
start=${EPOCHREALTIME/./}
finds "$causes" --device "$device" "${flags[@]}" "$to"
holds "$check"
printf 'ok - %s (%d ms)\n' "$*" $(((${EPOCHREALTIME/./} - start) / 1000))
