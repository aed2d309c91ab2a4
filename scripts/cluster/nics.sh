#!/usr/bin/env bash
# The verdicts of fabric and the doctor on four nodes with two model NICs each, in the shapes that GPU clusters have.
# ONLY=REGEX picks some of the cases.
# shellcheck disable=SC2317,SC2016
# shellcheck source=scripts/cluster/lib.sh
. "${0%/*}/lib.sh"
if [[ ! ${CLUSTER_DIR:-} ]]; then
	on_profile() { printf "%s $1\n" "${@:2}" | MODELNIC_PROFILE=${1#default} AT_ONCE=${AT_ONCE:-2} each_in_a_cluster --nics 2 4; }
	set -e
	on_profile default without_ip doctor_without_ip lost_address virtual_functions service_level lossy_port memlock
	on_profile mlx5 routed one_subnet unused_ports lost_nic classes evenly_slow slow_majority damaged_slot
	MODELNIC_GPUS=2 AT_ONCE=1 on_profile mlx5 gpus gpu_loads
	echo more_gpus | MODELNIC_GPUS=2 MODELNIC_PROFILE=mlx5 each_in_a_cluster --nics 1 4
	on_profile bnxt_re link_errors
	on_profile irdma routed classes
	exit
fi
export MODELNIC_CM_TIMEOUT=50
nodes=(node01 node02 node03 node04)
fabric=(krpingd fabric --hosts "$CLUSTER_NODES" --rsh on)
everywhere() { for node in "${nodes[@]}"; do on "$node" "$@"; done; }
switch_rule() { nft -f - <<<"table bridge fault { chain pass { type filter hook forward priority 0; $1; }; }"; }
all_pass() { holds ".coverage.ports == $1 and (.pairs | length == $2 and all(.state == \"passed\" and .gbps > 0))"; }
sys=/sys/class/infiniband

without_ip() {
	everywhere 'ip addr flush dev model1; ip link set model1 down'
	fabric_finds none "${fabric[@]}"
	all_pass 8 24
	holds '[.endpoints[] | select(.device == "model1") | .lid] | unique | length == 4'
	on node03 modelnic down model1
	on node02 "echo 9999 >$sys/model1/ports/1/counters/symbol_error"
	fabric_finds link_errors:node02+port_down:node03 "${fabric[@]}"
	on node03 'modelnic up model1; modelnic init model1'
	on node02 "echo 0 >$sys/model1/ports/1/counters/symbol_error"
	fabric_finds port_down:node03 "${fabric[@]}"
	holds '.findings[0].cure | test("^sudo sminfo")'
	on node03 modelnic up model1
	ip link set node04-1 master rail0
	fabric_finds unreachable:node04 "${fabric[@]}"
}

doctor_without_ip() {
	everywhere 'ip addr flush dev model0; ip addr flush dev model1'
	finds no_listener node02
	start_listener
	finds none node02
	holds '.coverage.ports == 4 and .coverage.smallest_loss_rate < 0.001 and any(.checks[]; test("validated pings"))'
	on node02 modelnic lose model1 100
	finds none --device model0 node02
	finds loss node02
	on node02 modelnic down model1
	finds port_down --device model1 node02
	holds '.findings[0].hosts == ["node02"]'
	# The verdict is the same from the host whose port is down. A port is never paired with one of another name.
	exits 1 on node02 krpingd doctor --json --rsh on node01 >"$tmp/report"
	holds '[.findings[] | select(.severity == "error") | [.cause, .hosts]] == [["port_down", ["node02"]]]'
	on node02 modelnic remove model1
	finds not_tested --rsh on node02
	holds '.findings[0].text | test("no InfiniBand port that is called model1")'
	exits 3 on node02 krpingd doctor --rsh on node01 >"$tmp/summary"
}

lost_address() {
	on node02 ip addr flush dev model1
	fabric_finds no_address:node02 "${fabric[@]}"
}

# A virtual function needs a GRH, and the partition of a tenant is not the first in the table.
virtual_functions() {
	everywhere 'ip addr flush dev model1; for nic in model0 model1; do modelnic needs-grh $nic; modelnic partition $nic; done'
	fabric_finds none "${fabric[@]}"
	all_pass 8 24
	start_listener
	finds none 198.18.0.2
	finds none node02
}

service_level() {
	everywhere ip addr flush dev model1
	on node02 'modelnic drop-sl model0 3; modelnic drop-sl model1 3'
	fabric_finds none "${fabric[@]}" --quick --sl 2
	fabric_finds blocked:node02 "${fabric[@]}" --sl 2 --sl 3
	holds '.findings[0] | .sl == 3 and .severity == "error" and (.endpoints | length) == 2'
	fabric_finds not_tested:node01,node02,node03,node04 "${fabric[@]}" --quick --tos 106
}

lossy_port() {
	on node03 modelnic lose model1 1000
	fabric_finds loss:node03 "${fabric[@]}"
	holds '.findings[0] | .endpoints == ["node03/model1"] and .loss_rate > 0.0003 and .loss_rate < 0.003'
}

# Opening a device raises the soft limit, and a job would still start with the low one.
memlock() {
	printf '#!/bin/sh\nexec prlimit --memlock=65536: setpriv --bounding-set -ipc_lock on "$@"\n' >"$tmp/rsh"
	chmod +x "$tmp/rsh"
	fabric_finds memlock:node01,node02,node03,node04 "${fabric[@]}" --quick --rsh "$tmp/rsh"
	holds '.findings[0] | (.text | test("only 64 KiB")) and (.cure | test("PropagateResourceLimitsExcept"))'
}

# Each port has a /31 link to a router. Each NIC has its own route to 10/8, and the two rails do not reach each other.
routed() {
	sysctl -qw net.ipv4.ip_forward=1
	for n in 1 2 3 4; do
		for rail in 0 1; do
			ip link set "node0$n-$rail" nomaster
			ip addr add "10.$rail.$n.0/31" dev "node0$n-$rail"
			on "node0$n" "ip addr flush dev model$rail scope global; ip addr add 10.$rail.$n.1/31 dev model$rail;
				ip route add 10.0.0.0/8 via 10.$rail.$n.0 dev model$rail metric $((100 + rail))"
		done
	done
	nft -f - <<<'table ip rails { chain pass { type filter hook forward priority 0;
		iifname { node01-0, node02-0, node03-0, node04-0 } ip daddr 10.1.0.0/16 drop;
		iifname { node01-1, node02-1, node03-1, node04-1 } ip daddr 10.0.0.0/16 drop; }; }'
	fabric_finds none "${fabric[@]}"
	all_pass 8 24
	start_listener
	finds none --src 10.1.1.1 10.1.2.1
	finds none --device model1 10.1.2.1
	on node03 ip route del 10.0.0.0/8 dev model1
	fabric_finds unreachable:node03 "${fabric[@]}"
	holds '.findings[0].text | test("no route")'
}

one_subnet() {
	for n in 1 2 3 4; do
		ip link set "node0$n-1" master rail0
		on "node0$n" "sysctl -q net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2;
			ip addr flush dev model1 scope global; ip addr add 198.18.0.1$n/24 dev model1"
	done
	fabric_finds same_subnet:node01,node02,node03,node04 "${fabric[@]}"
	all_pass 8 48
	on node02 modelnic remove model1
	fabric_finds no_address:node02+same_subnet:node01,node02,node03,node04 "${fabric[@]}" --quick
}

unused_ports() {
	everywhere ip addr flush dev model1
	on node04 modelnic down model1
	fabric_finds none "${fabric[@]}"
	holds '.coverage | .ports == 4 and ([.left_out[].port] | unique == ["model1 port 1"])'
	has "$tmp/summary" '^out of scope: model1 port 1 of node\[01-03\], because it has no IP address'
	fabric_finds no_address: "${fabric[@]}" --quick --network 198.18.0.0/24 --network 198.18.1.0/24
}

lost_nic() {
	on node01 modelnic remove model1
	fabric_finds no_address:node01 "${fabric[@]}" --quick
	on node01 'mkdir -p /sys/class/net/model1/device; ln -s ../../../drivers/bnxt_en /sys/class/net/model1/device/driver'
	finds no_driver
	holds '.verdict == "warned"'
	exits 1 on node01 krpingd doctor --strict >/dev/null
	fabric_finds no_driver:node01 "${fabric[@]}" --quick
	holds '.verdict == "failed"'
	on node01 'ln -sfn ../../../drivers/mlx5_core /sys/class/net/model1/device/driver'
	finds no_driver
	holds '.verdict == "failed"'
}

classes() {
	switch_rule 'oifname node03-1 ip dscp 26 drop'
	fabric_finds blocked:node03 "${fabric[@]}" --device model1
	holds '.verdict == "warned" and .findings[0].tos == 106'
	fabric_finds blocked:node03 env NCCL_IB_TC=104 "${fabric[@]}" --device model1
	holds '.verdict == "failed" and .findings[0].tos == 104 and any(.pairs[]; .state == "failed")'
}

evenly_slow() {
	everywhere modelnic slow model1 6
	fabric_finds slow: "${fabric[@]}" --quick
	holds '.verdict == "warned" and (.findings[0].text | test("198.18.1.0/24"))'
	everywhere modelnic slow model1 3
	fabric_finds slow: "${fabric[@]}" --quick
	holds '.verdict == "failed"'
	fabric_finds none "${fabric[@]}" --quick --device model0 --min-gbps 50%
	fabric_finds slow:node01,node02,node03,node04 "${fabric[@]}" --quick --device model1 --min-gbps 50%
}

slow_majority() {
	for node in node01 node03; do on $node modelnic slow model0 2; done
	fabric_finds slow:node01+slow:node03 "${fabric[@]}" --device model0
}

damaged_slot() {
	on node02 "echo 1 >$sys/model1/device/current_link_width; echo 2.5 GT/s PCIe >$sys/model1/device/current_link_speed"
	fabric_finds pcie_degraded:node02 "${fabric[@]}" --quick
	holds '.verdict == "failed"'
	all_pass 8 24
}

# This NIC has no counters of its own for the link, so those of its interface count.
link_errors() {
	local counter=/sys/class/net/model1/statistics/rx_crc_errors
	on node02 "echo 5 >$counter"
	fabric_finds link_errors:node02 "${fabric[@]}" --quick
	holds '.verdict == "warned"'
	on node02 "for count in \$(seq 6 3000); do echo \$count >$counter.new; mv $counter.new $counter; sleep 0.02; done" &
	fabric_finds link_errors:node02+link_errors:node02 "${fabric[@]}" --quick
	holds '.verdict == "failed" and (.findings[0].text | test("during the test: rx_crc_errors"))'
	start_listener
	finds link_errors+link_errors 198.18.1.2
	holds '.verdict == "failed"'
}

# The NICs get a limit that the CPU can keep up with, so that the figures do not depend on the machine.
limit_nics() {
	for nic in ${1:-model0 model1}; do everywhere "modelnic slow $nic 2; echo '2.5 Gb/sec (1X SDR)' >$sys/$nic/ports/1/rate"; done
}

gpus() {
	limit_nics
	fabric_finds none "${fabric[@]}"
	holds '.coverage.gpus == 8 and (.endpoints | all(.gpu_gbps > 0 and .host_gbps > 0) and (map(.gpu) | unique | length == 2))'
	on node03 modelnic slow gpu1 0.2
	on node02 modelnic busy gpu0
	on node04 rm /sys/bus/pci/devices/0000:a1:00.0
	fabric_finds differs:node04+not_tested:node02+slow_gpudirect:node03 "${fabric[@]}"
	holds 'any(.findings[]; .devices == ["0000:a1:00.0"] and .hosts == ["node03"])'
	cp "$tmp/report" "$tmp/earlier"
	on node03 rm /sys/bus/pci/devices/0000:a1:00.0 # The slow GPU is gone, and that is no repair.
	exits 3 "${fabric[@]}" --retest "$tmp/earlier" --exclude node02 --json "$tmp/report" >"$tmp/summary" 2>&1
	holds 'any(.findings[]; .cause == "differs" and .hosts == ["node04"])'
	holds '.mended == [] and any(.findings[].text; test("slow_gpudirect of node03 was not tested again"))'
	fabric_finds none "${fabric[@]}" --quick --no-gpu
	holds '.coverage | .gpus == null and (.left_out | tostring | test("GPUs"))'
}

gpu_loads() {
	limit_nics
	export MODELNIC_TRACE=$tmp/trace
	local flags=(--quick --load bisection --duration 2s --gpu)
	fabric_finds none "${fabric[@]}" "${flags[@]}"
	holds '.loads | length == 2 and all(.gbps > 0)'
	(($(grep -c 'register gpu=' "$MODELNIC_TRACE") > 32)) || fail "the loads have not used the GPUs"
	on node02 modelnic busy gpu0
	on node03 rm '/sys/bus/pci/devices/0000:a*'
	fabric_finds differs:node03+not_tested:node02+not_tested:node02,node03+not_tested:node03 "${fabric[@]}" "${flags[@]}"
}

# Each host has one NIC and two GPUs, and node03 has no CUDA.
more_gpus() {
	limit_nics model0
	on node02 modelnic garble gpu1
	printf '%s\n' '#!/bin/sh' '[ "$1" != node03 ] || LD_LIBRARY_PATH=' 'exec on "$@"' >"$tmp/rsh"
	chmod +x "$tmp/rsh"
	fabric_finds corruption:node02+not_tested:node03 "${fabric[@]}" --rsh "$tmp/rsh"
	holds '[.hosts[].gpus] == [2, 2, null, 2]'
}

$1
echo "ok - NICs: $* ($SECONDS s)"
