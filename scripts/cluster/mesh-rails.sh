#!/usr/bin/env bash
# The mesh on hosts that have two model NICs, and on a slow link. ONLY=REGEX picks some of the cases.
# shellcheck disable=SC2317
# shellcheck source=scripts/cluster/lib.sh
. "${0%/*}/lib.sh"
if [[ ! ${CLUSTER_DIR:-} ]]; then
	printf '%s\n' by_lid | MODELNIC_PROFILE='' each_in_a_cluster --nics 2 3 &
	printf '%s\n' alerts routed each_port by_management firewall | MODELNIC_PROFILE=mlx5 each_in_a_cluster --nics 2 4 || status=$?
	wait $! || status=$?
	echo slow | each_in_a_cluster 4 || status=$?
	exit "${status:-0}"
fi
export MODELNIC_CM_TIMEOUT=200
nodes=$(find /run/netns -mindepth 1 | wc -l)
echo "$CLUSTER_NODES" >"$tmp/hosts"

# start N FLAG...
start() {
	on "node0$1" exec krpingd serve --no-mount --metrics-addr :9791 --log-file "$tmp/log$1" --mesh "$tmp/hosts" "${@:2}" &
	pids[$1]=$!
}
start_all() { for ((n = 1; n <= nodes; n++)); do start $n "$@"; done; }
# all_have COUNT: every node has exactly so many probes, and all of them are answered.
all_have() {
	for ((n = 1; n <= nodes; n++)); do
		await has_up $n "$1"
		await shows "node0$n" '^krpingd_mesh_up{' "$1"
	done
}

# paste_command ALERT: runs the two commands of its summary, and leaves the doctor's report in $tmp/report.
paste_command() {
	local summary pattern='"krpingd doctor --listen" on (node0.), and "krpingd doctor ([^"]*)" on (node0.)'
	summary=$(jq -r "map(select(.labels.alertname == \"$1\"))[0].annotations.summary" "$tmp/report")
	[[ $summary =~ $pattern ]] || fail "no command in: $summary"
	on "${BASH_REMATCH[1]}" exec krpingd doctor --listen >"$tmp/listener" 2>&1 &
	await grep -qs listening "$tmp/listener"
	exits 1 on "${BASH_REMATCH[3]}" "krpingd doctor --json ${BASH_REMATCH[2]}" >"$tmp/report"
}

# The list has only management names. Three faults on three hosts must each name their own host and rail.
alerts() {
	start_prometheus {1..4}
	start_all
	all_have 6
	await shows node01 '^krpingd_mesh_probe_info{address="198.18.1.2",.*doctor="--device model1 198.18.1.2",host="node02",'
	shows node01 '^krpingd_mesh_ports_without_probe 0'
	await shows node01 '^krpingd_mesh_class_up{class="tos 106",.*} 1' 6
	scrape node01 | promtool check metrics
	await curl -sf --noproxy '*' -o "$tmp/out" http://127.0.0.1:9090/-/ready
	nft -f - <<<'table bridge fault { chain pass { type filter hook forward priority 0; oifname "node03-0" ip dscp 26 drop; }; }'
	on node02 modelnic down model1
	local class="RDMAClassUnreachable node03 model0 warning" down="RDMAHostUnreachable node02 model1 critical"
	await firing_are "$class,$down,RDMAPortDown node02 model1 critical" RDMAHostSlow # A busy core can make a node slow.
	on node04 'echo 9 >/sys/class/net/model0/statistics/rx_crc_errors'
	await firing_are "$class,$down,RDMAPortDown node02 model1 critical,RDMAPortErrors node04 model0 warning" RDMAHostSlow
	holds '.[] | select(.labels.alertname == "RDMAHostUnreachable").annotations | .cause != "" and (.summary | test("model1 198.18.1.2"))'
	paste_command RDMAClassUnreachable
	holds 'any(.findings[]; .tos == 106)'
}

by_lid() {
	for n in 1 2 3; do on "node0$n" 'ip addr flush dev model0'; done
	on node03 ip addr flush dev model1 # The other two hosts keep their addresses on this rail.
	start_all --sl 0 --sl 3
	all_have 4
	await shows node01 '^krpingd_mesh_probe_info{.*doctor="--device model0 --sl 0 node02",'
	await shows node01 '^krpingd_mesh_class_up{class="sl 3",.*} 1' 4
	on node02 modelnic drop-sl model0 3
	await shows node01 '^krpingd_mesh_class_up{class="sl 3",device="model0",peer="node02"} 0'
	kill "${pids[3]}" # Its next daemon has other mailboxes.
	wait "${pids[3]}"
	await has_up 1 2
	start 3
	all_have 4
	on node02 modelnic down model0
	await shows node01 '^krpingd_mesh_up{device="model0",peer="node02"} 0'
}

# Each NIC has a /31 link to the head, which routes only within a rail.
routed() {
	echo 1 >/proc/sys/net/ipv4/ip_forward
	nft -f - <<<'table ip rails { chain pass { type filter hook forward priority 0;
		ip saddr 198.19.0.0/24 ip daddr 198.19.1.0/24 drop; ip saddr 198.19.1.0/24 ip daddr 198.19.0.0/24 drop; }; }'
	for n in 1 2 3 4; do
		for rail in 0 1; do
			ip link set "node0$n-$rail" nomaster
			ip addr add "198.19.$rail.$((2 * n))/31" dev "node0$n-$rail"
			on "node0$n" "ip addr flush dev model$rail scope global; ip addr add 198.19.$rail.$((2 * n + 1))/31 dev model$rail
				ip route add 198.19.$rail.0/24 via 198.19.$rail.$((2 * n))"
		done
	done
	echo '198.19.[0-1].[3,5,7,9]' >"$tmp/hosts"
	start_all
	all_have 6
	shows node01 '^krpingd_mesh_up{device="model1",peer="198.19.1.[579]"} 1' 3
}

each_port() {
	echo '198.18.[0-1].[1-4]' >"$tmp/hosts"
	start_all --tos 106
	all_have 6
	shows node01 '^krpingd_mesh_up{device="model\([01]\)",peer="198.18.\1.[234]"} 1' 6
	await shows node01 '^krpingd_mesh_probe_info{.*doctor="--device model1 --tos 106 198.18.1.2",host="node02",'
	shows node01 '^krpingd_mesh_class_up' 0
}

# No address of the list is in a --network, and the last network is mistyped.
by_management() {
	echo '198.51.100.[1-4]' >"$tmp/hosts"
	start_all --network 198.18.0.0/24 --network 198.19.1.0/24
	all_have 3
	shows node01 '^krpingd_mesh_network_used{network="198.18.0.0/24"} 1'
	shows node01 '^krpingd_mesh_network_used{network="198.19.1.0/24"} 0'
}

# A node that cannot ask its peers probes only the listed rail, and says so.
firewall() {
	echo '198.18.0.[1-4]' >"$tmp/hosts"
	on node01 nft -f - <<<'table inet fault { chain out { type filter hook output priority 0; tcp dport 10000 drop; }; }'
	start_all
	await has_up 1 3
	shows node01 '^krpingd_mesh_ports_without_probe 1'
	on node01 krpingd status >"$tmp/status"
	has "$tmp/status" '^no probe uses 1 port: model1$'
	has "$tmp/status" '^only the listed address is known for 3 peers'
	on node01 nft delete table inet fault
	all_have 6
	shows node01 '^krpingd_mesh_ports_without_probe 0'
}

# The switch port's token bucket is larger than a packet, so only the long Reads can see its rate.
slow() {
	send_single_packets
	echo "${net}[1-4]" >"$tmp/hosts"
	tc qdisc add dev node02 root tbf rate 100mbit burst 64k limit 8m
	start_prometheus {1..4}
	start_all --device roce0 --mesh-interval 0.1
	await firing_are "RDMAHostSlow node02 roce0 warning"
	holds '.[0].annotations.summary | test("krpingd doctor --device roce0 192.0.2.2")'
	local command
	command=$(jq -r '.[0].annotations.summary | capture("\"(?<text>krpingd fabric [^\"]*)").text' "$tmp/report")
	# shellcheck disable=SC2086
	exits 1 $command --rsh on --json "$tmp/report" >"$tmp/log" 2>&1
	holds 'any(.findings[]; .cause == "slow" and .hosts == ["node02"])'
}

"$@"
echo "ok - mesh on rails: $case_name"
