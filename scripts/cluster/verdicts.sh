#!/usr/bin/env bash
# The verdicts of fabric and the doctor on software devices: what a pass covers, who is named, and whether each cure mends its fault.
# ONLY=REGEX picks some of the cases.
# shellcheck disable=SC2317,SC2016,SC2119
# shellcheck source=scripts/cluster/lib.sh
. "${0%/*}/lib.sh"
if [[ ! ${CLUSTER_DIR:-} ]]; then
	printf '%s\n' missing_rail dead_class class_faults dead_path large_loss outage ring link_local docker_bridge route_cure neighbour_cure netmask_cure \
		switch_mtu few_descriptors held_device both_ways cut_short small_server | AT_ONCE=${AT_ONCE:-2} each_in_a_cluster 4
	exit
fi
any_network=(krpingd fabric --hosts "$CLUSTER_NODES" --rsh on --device roce0)
fabric=("${any_network[@]}" --network "${net}0/24")

# mends NODE COMMAND...: after the first cure of the last report is pasted on the node, the command must find nothing.
mends() {
	paste_cure "$1"
	fabric_finds none "${@:2}" --quick
}

missing_rail() {
	on node04 ip addr add 203.0.113.4/24 dev lo
	fabric_finds no_address:node01+no_address:node02+no_address:node03 "${fabric[@]}" --quick --network 203.0.113.0/24
	on node04 ip addr del 203.0.113.4/24 dev lo
	on node01 ip addr flush dev eth0
	fabric_finds no_address:node01 "${any_network[@]}" --quick
	for n in 2 3 4; do on node0$n ip addr flush dev eth0; done
	fabric_finds none "${any_network[@]}" --quick
	has "$tmp/summary" '^out of scope: eth0 of node\[01-04\], because it has no IP address'
	has "$tmp/summary" '^covered: 4 ports; .*--quick'
}

dead_class() {
	rule node02 "ip dscp 26 drop"
	fabric_finds blocked:node02 "${fabric[@]}"
	holds '.verdict == "warned" and .findings[0].tos == 106'
	fabric_finds blocked:node02 "${fabric[@]}" --tos 0 --tos 0x6a
	holds '.verdict == "failed" and .findings[0].tos == 106 and [.coverage.classes[].tos] == [0, 106] and (.pairs | length) == 12'
	fabric_finds none "${fabric[@]}" --quick --tos 32
	start_listener
	for device in roce0 iwarp0; do
		finds blocked --device $device "${net}2"
		holds '.verdict == "warned" and .findings[0].tos == 106'
	done
	exits 1 on node01 krpingd doctor --device roce0 --strict "${net}2" >/dev/null
	exits 1 on node01 krpingd run "client,dev=roce0,addr=${net}2,port=9999,tos=106,timeout=1" 2>"$tmp/said"
	has "$tmp/said" "krpingd doctor --device roce0 --tos 106 ${net}2"
	printf 'NCCL_IB_TC=106\r\n' >"$tmp/nccl.conf"
	NCCL_CONF_FILE=$tmp/nccl.conf finds blocked --device roce0 "${net}2"
	holds '.verdict == "failed" and .findings[0].tos == 106 and (.coverage.classes | length) == 2'
}

# Only some flows from two of the three senders are dead.
# Datagrams of the second class pass, and its connections do not. Then only its large packets are dropped.
class_faults() {
	send_single_packets
	rule node02 'ip dscp 26 udp dport 4791 @th,64,8 < 0x20 drop'
	fabric_finds unexplained:node02 "${fabric[@]}" --tos 0 --tos 106 --quick
	on node02 nft delete table inet fault
	rule node02 'ip dscp 26 meta length > 2000 drop'
	fabric_finds mtu_black_hole:node02 "${fabric[@]}" --tos 0 --tos 106 --quick
	exits 1 paste_cure node02
	on node02 nft delete table inet fault
	paste_cure node02
}

dead_path() {
	rule node04 "ip saddr { ${net}1, ${net}2 } th sport != 4791 udp dport 4791 jhash ip saddr . th sport mod 16 seed 1 == 0 drop"
	fabric_finds bad_path:node04 "${fabric[@]}"
}

large_loss() {
	send_single_packets
	rule node02 "meta length > 2000 numgen inc mod 1000 == 999 drop"
	fabric_finds loss:node02 "${fabric[@]}"
	holds '.findings[0] | .loss_rate > 0.0005 and .loss_rate < 0.002 and (.text | test("loses plain IP too"))'
	holds 'any(.pairs[]; .to == "node02" and .state == "failed")'
}

received() { awk '$1 == "node04:" { print $2 }' /proc/net/dev; }
is_under_way() { (($(received) > 1000000)); }
has_dropped() { nft list table bridge fault | grep -qE 'counter packets [0-9]{4}'; }

# The whole fabric drops everything until several tests have met that.
outage() {
	{
		await is_under_way
		nft -f - <<<'table bridge fault { chain pass { type filter hook forward priority 0; oifname { node01, node02, node03, node04 } counter drop; }; }'
		await has_dropped
		nft delete table bridge fault
	} &
	fabric_finds intermittent: "${fabric[@]}"
	holds '.verdict == "failed" and (.pairs | all(.state == "passed"))'
}

ring() {
	for n in 1 2 3 4; do
		next=node0$((n % 4 + 1))
		on node0$n "ip addr flush dev eth0; ip link add out up type veth peer name in netns $next; ip addr add 10.9.$n.1/30 dev out"
		on "$next" "ip addr add 10.9.$n.2/30 dev in; ip link set in up"
	done
	fabric_finds none "${any_network[@]}" --quick
	holds '[.endpoints[].rail] | unique | length == 5'
	on node02 ip addr flush dev in
	fabric_finds not_tested:node01 "${any_network[@]}" --quick
}

link_local() {
	for n in 1 2 3 4; do on node0$n "ip addr flush dev eth0; ip addr add 169.254.$n.1/16 dev eth0"; done
	fabric_finds none "${any_network[@]}" --quick
	holds '[.endpoints[].rail] | unique == ["169.254.0.0/16", "198.51.100.0/24"]'
}

docker_bridge() {
	for n in 1 2 3 4; do on node0$n "ip link add docker0 up type bridge; ip addr add 172.$((n == 2 ? 18 : 17)).0.1/16 dev docker0"; done
	fabric_finds none "${any_network[@]}" --quick
	holds '[.coverage.left_out[].port] == ["docker0"]'
}

# Each node has a subnet of its own behind a router, and a bridge of node03 covers the subnets of the others.
route_cure() {
	sysctl -qw net.ipv4.ip_forward=1
	for n in 1 2 3 4; do
		ip link set node0$n nomaster
		ip addr add 172.17.2$n.1/24 dev node0$n
		on node0$n "ip addr flush dev eth0; ip addr add 172.17.2$n.12/24 dev eth0; ip route add default via 172.17.2$n.1"
	done
	on node03 'ip link add docker0 up type bridge; ip addr add 172.17.0.1/16 dev docker0'
	fabric_finds wrong_interface:node03 "${any_network[@]}" --network 172.17.16.0/20
	mends node03 "${any_network[@]}" --network 172.17.16.0/20
	on node02 'ip addr flush dev eth0; ip addr add 172.17.22.12/20 dev eth0'
	fabric_finds unreachable:node02 "${any_network[@]}" --network 172.17.16.0/20
	holds '.findings[0].text | test("netmask is too short")'
}

neighbour_cure() {
	on node01 ip neigh replace "${net}3" dev eth0 lladdr 02:00:00:00:00:99 nud permanent
	fabric_finds unreachable:node01 "${fabric[@]}"
	mends node01 "${fabric[@]}"
}

# node02 reaches the other three nodes, except for node04, which is in the upper half of the subnet.
netmask_cure() {
	on node04 "ip addr flush dev eth0; ip addr add ${net}200/24 dev eth0"
	on node02 "ip addr flush dev eth0; ip addr add ${net}2/25 dev eth0"
	fabric_finds unreachable:node02 "${fabric[@]}"
	mends node02 "${fabric[@]}"
}

# The cure must leave the fault to be seen until the switch is mended.
switch_mtu() {
	send_single_packets
	ip link set node03 mtu 1500
	fabric_finds mtu_black_hole:node03 "${fabric[@]}"
	holds '.findings[0].cure | test("^ping .* switch port .* 9000")'
	exits 1 paste_cure node03 2>/dev/null
	ip link set node03 mtu 9000
	mends node03 "${fabric[@]}"
}

few_descriptors() {
	exits 3 prlimit --nofile=20 "${fabric[@]}" --quick >"$tmp/summary" 2>&1
	has "$tmp/summary" "^incomplete not_tested: .*ulimit -n"
	lacks "$tmp/summary" "at fault"
}

held_device() {
	on node03 exec krpingd run "server,persist,dev=roce0,addr=${net}3,port=9999" >/dev/null 2>&1 &
	await on node03 "ss -Hlun | grep -q :4791"
	fabric_finds not_tested:node03 "${fabric[@]}" --quick --junit "$tmp/xml"
	holds '[.hosts[].state] == ["passed", "passed", "skipped", "passed"]'
	has "$tmp/xml" 'failures="0" errors="1"'
}

# Each check holds the UDP port that the listener of its own host needs for the other check.
both_ways() {
	start_listener
	on node01 exec krpingd doctor --listen node01 >"$tmp/other" &
	await grep -qs "only at 198.51.100.1" "$tmp/other"
	on node02 krpingd doctor --device roce0 node01 >"$tmp/said" &
	finds none --device roce0 node02
	wait $! || fail "$(cat "$tmp/said")"
}

cut_short() {
	start_listener
	tc qdisc add dev node02 root tbf rate 2mbit burst 20k limit 1m
	finds not_tested --device roce0 --tos 0 "${net}2"
}

small_server() {
	on node02 exec krpingd rping -s -P -a "${net}2" --device roce0 >/dev/null 2>&1 &
	await on node02 "ss -Hlun | grep -q :4791"
	finds not_tested --device roce0 "${net}2"
	holds '.findings[0].text | test("^Large packets were not tried")'
}

$1
echo "ok - verdicts: $* ($SECONDS s)"
