#!/usr/bin/env bash
# Tests fabric under load, with faults that begin during the run. ONLY=REGEX picks some of the cases.
# shellcheck disable=SC2317,SC2016
# shellcheck source=scripts/cluster/lib.sh
. "${0%/*}/lib.sh"
if [[ ! ${CLUSTER_DIR:-} ]]; then
	set -e
	printf '%s\n' 'shares roce0' 'shares iwarp0' outage decline host_dies interrupted | AT_ONCE=${AT_ONCE:-6} each_in_a_cluster 5
	printf "2 2 3 bash $0 %s\n" oversubscribed uplink_outage | grep -E -e "${ONLY:-.}" | xargs -r -L 1 -P 2 "${0%/*}/../lab/clos" run
	echo counters | MODELNIC_PROFILE=mlx5 each_in_a_cluster --nics 1 3
	exit
fi
fabric=(krpingd fabric --hosts "$CLUSTER_NODES" --rsh on --device roce0 --network "${net}0/24" --quick)
limit() { tc "${@:3}" qdisc replace dev "$1" root tbf rate "$2" burst 128k latency 20ms; }
limit_ports() { for node in node0{1..5}; do limit "$node" "$1" && limit eth0 "$1" -n "$node"; done; }

# start FLAG... starts a run, and returns once its loads have run for a second.
start() {
	"${fabric[@]}" "$@" --json "$tmp/report" >"$tmp/summary" 2>"$tmp/progress" </dev/null &
	run=$!
	await grep -qs 'seconds under load: [1-9]' "$tmp/progress"
}

# ends_with FINDINGS is fabric_finds for the run that was started.
ends_with() {
	local status=0
	wait "$run" || status=$?
	found_are "$1" "$status"
}

# began_at SECONDS: the first finding must have that time.
began_at() { holds ".findings[0].time | sub(\"[.].*Z\"; \"Z\") | fromdate - $1 | fabs <= 2"; }

# The receivers' figures can never be above the links' rates, and each pattern must fill a good part of them.
shares() {
	limit_ports 100mbit
	fabric_finds none "${fabric[@]/roce0/$1}" --duration 6s
	holds '[.loads[].pattern] | unique == ["alltoall", "bisection", "incast"]'
	holds '.loads[] | select(.pattern != "incast") | .gbps > 0.25 and .gbps < 0.51 and (.senders | length == 5)'
	holds '.loads[] | select(.pattern == "incast") | .gbps > 0.05 and .gbps < 0.105 and (.senders | length == 4) and
		([.senders[].share] | add | . > 0.99 and . < 1.01) and .bystander.idle_us > 0 and .bystander.loaded_us > 0'
	holds '(.command | test("^krpingd fabric --hosts .* --duration 6s")) and all(.hosts[]; .kernel | length > 0)'
}

# One node is cut off for two seconds. Another loses its carrier for a moment.
outage() {
	limit_ports 100mbit
	start --duration 8s
	local began=$EPOCHSECONDS
	ip link set node03 nomaster
	sleep 2 # This is the length of the fault, and not a wait.
	ip link set node03 master fabric
	ip link set node05 down
	ip link set node05 up
	ends_with intermittent:node03+link_errors:node05
	began_at "$began"
	lacks "$tmp/summary" 'directions passed'
}

decline() {
	limit_ports 100mbit
	start --load bisection --duration 8s
	limit eth0 15mbit -n node02
	ends_with slow:node02
	holds '.findings[0] | .load == "bisection" and has("time") and (.text | test("it sends"))'
}

host_dies() {
	limit_ports 100mbit
	start --load alltoall --duration 15s
	local began=$EPOCHSECONDS
	power_off node04
	ends_with unreachable:node04
	began_at "$began"
	holds '.loads[0].seconds > 5 and ([.hosts[] | select(.state == "passed")] | length == 4)'
}

interrupted() {
	limit_ports 100mbit
	start --duration 2d
	await grep -qs 'seconds under load: [2-9]' "$tmp/progress"
	kill -TERM "$run"
	ends_with "not_tested:$(echo node0{1..5} | tr ' ' ,)"
	holds '.loads[0] | .pattern == "bisection" and .gbps > 0'
	nothing_is_left
}

# Three hosts of 100 Mb/s share two uplinks of 100 Mb/s.
oversubscribe() {
	local a b
	while read -r a b; do fault "$a" "$b" rate 100mbit && fault "$b" "$a" rate 100mbit; done <"$CLUSTER_DIR/cables"
	fabric=(krpingd fabric --hosts "$CLUSTER_NODES" --rsh on --device roce0 --network 198.18.0.0/15 --quick --load bisection)
}

oversubscribed() {
	oversubscribe
	fabric_finds none "${fabric[@]}"
	holds '.loads[0] | .gbps > 0.3 and .gbps < 0.41 and .oversubscription > 1.2 and .oversubscription < 2'
	start --duration 8s
	fault leaf1 spine2 rate 10mbit
	ends_with slow:
	holds '.findings[0].links == [{from: "leaf1", to: "spine2"}, {from: "spine2", to: "leaf2"}]'
}

uplink_outage() {
	oversubscribe
	start --duration 8s
	local began=$EPOCHSECONDS
	fault leaf2 spine1 blackhole
	sleep 2.5 # This is the length of the fault, and not a wait.
	fault leaf2 spine1 rule accept
	ends_with intermittent:
	began_at "$began"
	holds '.findings[0].severity == "error"'
}

# The model has neither PFC nor ECN, so this test raises the counters as a NIC would.
counters() {
	local count=0 node
	for node in node0{1..3}; do for name in np_cnp_sent np_ecn_marked_roce_packets; do echo 0 >"$(counter "$node" $name)"; done; done
	fabric=(krpingd fabric --hosts "$CLUSTER_NODES" --rsh on --quick --load incast)
	fabric_finds none "${fabric[@]}" --duration 1s
	holds '.loads[0].counters == {cnps: 0, ecn_marks: 0, sequence_errors: 0} and all(.endpoints[]; .pci == "0000:30:00.0" and (.guid | length == 19))'
	start
	while [[ ! -s $tmp/summary ]]; do
		count=$((count + 100))
		echo $count >"$tmp/count" && mv "$tmp/count" "$(counter node02 packet_seq_err)"
		sleep 0.1 # This is the pace of the counter, and not a wait.
	done
	ends_with congestion:+congestion:
	holds '[.findings[].text] | (.[0] | test("sequence errors. PFC is off")) and (.[1] | test("ECN is off"))'
}
counter() { echo "/dev/shm/$1/class/infiniband/model0/ports/1/hw_counters/$2"; }

"$@"
echo "ok - loads: $*"
