#!/usr/bin/env bash
# fabric and the doctor between two hosts, each with two NICs. A NIC sends by its own port, whatever the IP routes say.
# ONLY=REGEX picks some of the cases.
# shellcheck disable=SC2317
profiles="mlx5 irdma"
export MODELNIC_DEVICES=2
# shellcheck source=scripts/model/lib.sh
. "${0%/*}/lib.sh"

# The host "near" is the lab's own network namespace, and "far" is a second one. A bridge joins the four NICs.
touch "$tmp"/{far,switch}
unshare --net="$tmp/far" ip link set lo up
unshare --net="$tmp/switch" ip link add switch up type bridge
at_exit="umount $tmp/far $tmp/switch"
cat >"$tmp/rsh" <<-END
	#!/bin/sh
	host=\$1
	shift
	[ "\$host" = near ] || set -- nsenter --net="$tmp/\$host" "\$@"
	exec "\$@"
END
chmod +x "$tmp/rsh"
at_host() { "$tmp/rsh" "$@"; }
for n in 0 1; do
	ip link set "model$n-peer" netns "$tmp/switch"
	at_host far ip link add "model$n" up mtu 9000 type veth peer name "far$n" mtu 9000 netns "$tmp/switch"
	for link in "model$n-peer" "far$n"; do at_host switch ip link set "$link" mtu 9000 master switch up; done
done
switch_forwards() { [[ $(at_host switch bridge link | grep -c "state forwarding") == 4 ]]; }
await switch_forwards

# Each NIC answers ARP only for its own address. Otherwise a peer could send to the wrong NIC, which is a real fault.
for host in near far; do at_host "$host" sysctl -q net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2; done

# give_addresses HOST ADDRESS_OF_MODEL0 ADDRESS_OF_MODEL1
give_addresses() {
	at_host "$1" ip -batch - <<-END
		addr flush dev model0 scope global
		addr flush dev model1 scope global
		addr add $2/24 dev model0
		addr add $3/24 dev model1
	END
}
use_two_subnets() {
	give_addresses near 192.0.2.1 198.51.100.1
	give_addresses far 192.0.2.11 198.51.100.11
}

use_one_subnet() {
	give_addresses near 192.0.2.1 192.0.2.2
	give_addresses far 192.0.2.11 192.0.2.12
}

fabric=(krpingd fabric --hosts "near,far" --rsh "$tmp/rsh")
all_pairs_pass() { holds ".pairs | length == $1 and all(.state == \"passed\" and .gbps > 0 and .latency_us > 0)"; }

# Each subnet is a rail, and the NICs are chosen without any flag.
two_rails() {
	use_two_subnets
	fabric_finds none "${fabric[@]}"
	holds '[.endpoints[] | .host + " " + .device + " " + .rail] | sort ==
		["far model0 192.0.2.0/24", "far model1 198.51.100.0/24", "near model0 192.0.2.0/24", "near model1 198.51.100.0/24"]'
	all_pairs_pass 4
}

one_device() {
	use_two_subnets
	fabric_finds none "${fabric[@]}" --device model1
	holds '[.endpoints[].device] == ["model1", "model1"]'
	all_pairs_pass 2
}

# The two hosts share the state of the model's devices, so the port goes down on both.
port_down() {
	use_two_subnets
	modelnic down model1
	exits 1 "${fabric[@]}" --json "$tmp/report" >"$tmp/log" 2>&1
	report_agrees_with 1
	holds '[.findings[] | select(.severity == "error")] | all(.cause == "port_down") and ([.[].hosts[]] | unique == ["far", "near"])'
	holds '[.pairs[] | select(.state == "passed")] | length == 2'
	modelnic up model1
}

# The routes of both hosts prefer model0. That may cause a warning, but each NIC must be tested with both NICs of the other host.
fabric_in_one_subnet() {
	use_one_subnet
	local status=0
	"${fabric[@]}" --json "$tmp/report" >"$tmp/log" 2>&1 || status=$?
	holds '[.pairs[] | tostring | select(test("the packets of model1 leave by"))] == []'
	holds 'all(.findings[]; .severity != "error")'
	report_agrees_with "$status"
	all_pairs_pass 8
}

doctor_in_one_subnet() {
	use_one_subnet
	"$tmp/rsh" far krpingd doctor --listen >"$tmp/listener" &
	local listener=$! undo=$at_exit status
	at_exit="kill $listener; $undo"
	await grep -qs listening "$tmp/listener"
	for ends in "model0 192.0.2.1 192.0.2.11" "model1 192.0.2.2 192.0.2.11" "model0 192.0.2.1 192.0.2.12"; do
		read -r device from to <<<"$ends"
		case_name="the doctor from $from to $to" status=0
		krpingd doctor --json --src "$from" "$to" >"$tmp/report" || status=$?
		holds 'all(.findings[]; .severity != "error")'
		holds "(.checks[0] | test(\"device $device\")) and any(.checks[]; test(\"validated pings\"))"
		report_agrees_with "$status"
	done
	at_exit=$undo
	kill "$listener"
	wait "$listener"
}

for case in two_rails one_device port_down fabric_in_one_subnet doctor_in_one_subnet; do
	[[ $case =~ ${ONLY:-.} ]] || continue
	case_name=$case
	"$case"
	echo "ok - $case"
done
