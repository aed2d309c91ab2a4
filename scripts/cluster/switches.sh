#!/usr/bin/env bash
# fabric, the doctor and the mesh on a leaf-spine fabric. scripts/soak/switches has the random faults. ONLY=REGEX picks some of the cases.
# shellcheck disable=SC2317,SC2016
# shellcheck source=scripts/cluster/lib.sh
. "${0%/*}/lib.sh"
if [[ ! ${CLUSTER_DIR:-} ]]; then
	printf "%s bash $0 %s\n" '--icmp-limit 3 2 2' limited '3 2 2' silent '3 2 2' other_hash '3 2 2' one_class '--no-names 3 2 2' odd_names \
		'3 2 2' reported_mtu '3 2 2' heavy_loss '3 2 2' dead_spine '3 2 2' no_route '--no-names 3 2 2' outbound_addresses \
		'3 2 2' plain_udp '2 2 1' doctor '3 2 2' mesh | grep -E -e "${ONLY:-.}" | xargs -r -L 1 -P "${AT_ONCE:-2}" "${0%/*}/../lab/clos" run
	exit
fi
fabric=(krpingd fabric --hosts "$CLUSTER_NODES" --rsh on --device roce0 --network 198.18.0.0/15 --quick)
names_link() { holds ".findings[0].links == [{from: \"$1\", to: \"$2\"}]"; }

# The user has no privilege, and the switches answer only once a second.
limited() {
	fault spine1 leaf2 blackhole
	printf '%s\n' '#!/bin/sh' 'node=$1; shift; exec on "$node" setpriv --reuid 1001 --regid 1001 --clear-groups "$@"' | install /dev/stdin "$tmp/as-user"
	fabric_finds bad_path: "${fabric[@]}" --rsh "$tmp/as-user" --html "$tmp/page"
	names_link spine1 leaf2
	holds '.coverage | .links == 12 and .known_links == 12'
	has "$tmp/summary" '^failed: the network is at fault: the link from spine1 to leaf2'
	has "$tmp/page" '<line class="fault".*<title>bad_path: the link from spine1 to leaf2'
}

silent() {
	for spine in spine1 spine2; do
		on $spine nft -f - <<<'table ip quiet { chain out { type filter hook output priority 0; icmp type time-exceeded drop; }; }'
	done
	fault leaf3 spine2 mtu 1500
	fabric_finds mtu_black_hole: "${fabric[@]}"
	holds '.findings[0] | .switches == ["leaf3"] and .flow_share > 0.3 and .flow_share < 0.7 and (.text | test("one uplink of leaf3"))'
	holds '.coverage | .untraced_flows > 0 and (has("links") | not)'
}

# Full-size packets take their spine by another hash than the probes do.
other_hash() {
	for l in 1 2 3; do
		on leaf$l "ip route add 198.18.0.0/15 via 198.19.$l.2 table 1; ip route add 198.18.0.0/15 via 198.19.$l.4 table 2
			for s in 1 2; do ip route add throw 198.18.$l.0/24 table \$s; ip rule add fwmark \$s table \$s; done"
		on leaf$l nft -f - <<<"table ip spread { chain in { type filter hook prerouting priority -150;
			meta length > 100 meta mark set jhash ip saddr . ip daddr . udp sport mod 2 seed $l offset 1; }; }"
	done
	fault leaf1 spine2 rule 'ip length > 100 drop'
	fabric_finds bad_path: "${fabric[@]}"
	holds '.findings[0] | .switches == ["leaf1"] and (has("links") | not) and (.text | test("do not follow the known paths"))'
}

one_class() {
	fault leaf2 spine1 rule 'ip dscp 26 drop'
	fabric_finds bad_path: "${fabric[@]}"
	names_link leaf2 spine1
	holds '.verdict == "warned" and .findings[0].tos == 106'
}

odd_names() {
	sed 's/leaf2/<b>two\&/; /spine/d' "$CLUSTER_DIR/topology.conf" >"$tmp/topology"
	fault leaf2 spine2 loss 2
	fabric_finds loss: "${fabric[@]}" --topology "$tmp/topology" --html "$tmp/page"
	names_link '<b>two&' 198.19.1.4
	has "$tmp/page" '&lt;b&gt;two&amp;'
	exits 1 grep -q '<b>two' "$tmp/page"
	head -n 2 "$tmp/topology" >"$tmp/short"
	exits 2 "${fabric[@]}" --topology "$tmp/short" 2>"$tmp/said"
	has "$tmp/said" 'no switch has node\[05-06\]'
}

# The switches report the small MTU, and the second run begins with the path MTUs that the hosts remember.
reported_mtu() {
	on spine2 ip link set leaf2 mtu 1500
	on leaf2 ip link set spine2 mtu 1500
	for _ in 1 2; do
		fabric_finds mtu_black_hole: "${fabric[@]}"
		holds '.findings[0].place == "the cable between leaf2 and spine2"'
	done
}

# Many probes and answers are lost too.
heavy_loss() {
	fault leaf1 spine1 blackhole
	fault spine2 leaf2 loss 30
	fabric_finds bad_path:+loss: "${fabric[@]}"
	holds '[.findings[].place] | sort == ["the link from leaf1 to spine1", "the link from spine2 to leaf2"]'
}

dead_spine() {
	fault all spine2 blackhole
	fabric_finds bad_path: "${fabric[@]}"
	holds '.findings[0].switches == ["a silent switch between leaf[1-3]"]'
}

no_route() {
	on spine2 ip route del 198.18.2.0/24
	fabric_finds bad_path: "${fabric[@]}"
	names_link spine2 leaf2
}

# By default Linux answers from the address of the answer's own way out, so the addresses of a spine cannot be joined.
outbound_addresses() {
	for switch in leaf{1..3} spine{1,2}; do on "$switch" 'echo 0 >/proc/sys/net/ipv4/icmp_errors_use_inbound_ifaddr'; done
	fault spine2 leaf3 loss 3
	fabric_finds loss: "${fabric[@]}"
	holds '.findings[0].place == "one uplink of 198.18.3.254 (for packets to it)"'
}

plain_udp() {
	fault spine2 leaf1 loss 2
	fabric_finds loss: "${fabric[@]/roce0/iwarp0}"
	names_link spine2 leaf1
}

doctor() {
	fault spine1 leaf1 loss 5
	finds loss --device roce0 --rsh on --via node02 198.18.2.1
	holds 'any(.checks[]; . == "traced path of 6 failing flows from 198.18.2.1 to 198.18.1.1: leaf2 > spine1 > leaf1")'
	holds '.findings[0].text | test("differ at hop 2: the failing flows pass spine1 there, and a working flow passes spine2")'
	fault spine1 leaf1 clear
	fault leaf1 spine2 blackhole
	start_listener
	finds bad_path --device roce0 198.18.2.1
	holds '.findings[0].text | test("differ at hop 2: the failing flows get no answer there, and a working flow passes spine1")'
}

# The probes find working paths by themselves, so only the new flows can show the fault.
mesh() {
	echo '198.18.[1-3].[1-2]' >"$tmp/hosts"
	start_prometheus {1..6}
	for n in {1..6}; do
		on "node0$n" exec krpingd serve --no-mount --metrics-addr :9791 --log-file "$tmp/log$n" --mesh "$tmp/hosts" --device roce0 --mesh-interval 0.01 &
	done
	for n in {1..6}; do await has_up "$n" 5; done
	fault leaf1 spine1 blackhole
	fault spine1 leaf2 blackhole
	for n in {1..6}; do await shows "node0$n" '^krpingd_mesh_up.* [01]$' 5; done
	await eval 'scrape node01 | grep -q "^krpingd_mesh_dead_flows_total.* [1-9]"'
	await firing_are "RDMAFabricFault null null critical" RDMAHostSlow
	local command
	command=$(jq -r '.[0].annotations.summary | capture("\"(?<text>krpingd fabric [^\"]*)").text' "$tmp/report")
	# shellcheck disable=SC2086
	fabric_finds bad_path:+bad_path: $command --rsh on --network 198.18.0.0/15 --quick
}

"$1"
echo "ok - switches: $1 ($SECONDS s)"
