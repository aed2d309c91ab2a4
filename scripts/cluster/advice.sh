#!/usr/bin/env bash
# What ordinary tests say of a bad link, their bounds, and cures that cure.
# shellcheck disable=SC2016,SC2119,SC2317
# shellcheck source=scripts/cluster/lib.sh
. "${0%/*}/lib.sh"
if [[ ! ${CLUSTER_DIR:-} ]]; then
	printf '%s\n' {black_hole,dies_uncounted,silence,detour,slow_link}' '{roce0,iwarp0} {dead_roce,beside_a_daemon,lossy_link,source_ports,cures,routed_cure,rejects,taken_port,ordinary_user}' roce0' | each_in_a_cluster
	exit
fi
device=$2

serve() {
	on node02 exec krpingd run "server,persist,dev=$device,addr=0.0.0.0,port=9999" >"$tmp/server" 2>&1 &
	await on node02 "ss -Hlntu | grep -qE ':(4791|9999)\b'"
}
client() { on node01 krpingd run --json "client,dev=$device,addr=192.0.2.2,port=9999,$1" >"$tmp/report" 2>"$tmp/said"; }
second_nic() {
	ip link add second mtu 9000 type veth peer name eth1 mtu 9000 netns node01
	ip link set second master fabric up
	on node01 "ip addr add 192.0.2.9/24 dev eth1; ip link set eth1 up"
}

black_hole() {
	serve
	send_single_packets
	ip link set node02 mtu 1500
	client count=3
	for test in validate rlat wlat bw; do
		exits 1 client "count=300,size=64k,timeout=2,$test"
		holds ".error | test(\"^small packets got through, .* suspect the MTU.*krpingd doctor --device $device 192.0.2.2$\") and (test(\"peer\") | not)"
	done
}

# The path dies while the figures leave the messages out. Large messages had arrived, so the MTU is not the cause.
dies_uncounted() {
	sent() { on node01 cat /sys/class/net/eth0/statistics/tx_bytes; }
	has_sent() { (($(sent) > $1)); }
	cut_off() {
		await has_sent $(($(sent) + 50000000))
		ip link set node02 nomaster
		exits 1 wait $!
		holds '.errno == "ETIMEDOUT" and (.error | test("suspect the MTU") | not)'
		ip link set node02 master fabric
	}
	on node02 exec krpingd perftest write_bw -R -D 400 -d "$device" >/dev/null 2>&1 &
	server=$!
	on node01 krpingd perftest write_bw -R -D 400 -d "$device" --json --wait 60 --timeout 2 192.0.2.2 >"$tmp/report" 2>/dev/null &
	cut_off
	kill "$server" 2>/dev/null || true
	wait "$server" || true
	serve
	client bw,size=64k,warmup=100,timeout=2 &
	cut_off
}

silence() {
	rule node02 drop
	exits 1 client count=3,size=64k,timeout=1
	holds '.errno == "ETIMEDOUT" and (.error | test("MTU") | not)'
	start_listener
	read -r -a command < <(jq -r '.error | sub(".*run: krpingd doctor "; "")' "$tmp/report")
	finds unreachable "${command[@]}"
}

# QPs that are connected by hand have had no handshake, so nothing shows that small packets pass.
dead_roce() {
	rule node02 "udp dport 4791 drop"
	on node02 exec krpingd perftest write_bw -n 50 --retry_count 1 >/dev/null 2>&1 &
	exits 1 on node01 krpingd perftest write_bw -n 50 --retry_count 1 --json --wait 60 192.0.2.2 >"$tmp/report" 2>/dev/null
	holds '.error | test("sent 2 times.*UDP port 4791") and (test("got through|suspect the MTU") | not)'
}

beside_a_daemon() {
	serve
	echo '192.0.2.[1-2]' >"$tmp/hosts"
	on node01 exec krpingd --mount "$mnt" --device roce0 --mesh "$tmp/hosts" 2>/dev/null &
	await on node01 "ss -Hlun | grep -q ':4791\b'"
	exits 1 client count=1
	holds '.error | test("krpingd run --attach DIR")'
	exits 255 on node01 krpingd rping -c -a 192.0.2.2 --device roce0 2>"$tmp/said"
	has "$tmp/said" "write the arguments to the file rping"
	kill $!
	wait $!
}

detour() {
	serve
	second_nic
	client count=1
	if grep warning "$tmp/said"; then fail "it warned of the right interface"; fi
	client count=1,src=192.0.2.9
	has "$tmp/said" "warning: 192.0.2.9 is an address of eth1, but the route to 192.0.2.2 leaves by eth0"
}

slow_link() {
	serve
	tc qdisc add dev node02 root tbf rate 20mbit burst 20k limit 1m
	client bw,size=64k,count=10,min_gbps=0.00001
	exits 1 client bw,size=64k,count=10,min_gbps=0.1
	holds '.errno == "ERANGE" and .gbps < 0.1 and (.error | test("^0.0[0-9]+ Gb/s is below min_gbps=0.1$"))'
	exits 1 client size=64k,count=5,max_p50_us=5000,max_p99_us=5000
	holds '.error | test("p50 of [0-9.]+ us is above max_p50_us=5000; a p99 of")'
}

lossy_link() {
	serve
	rule node02 "udp dport 4791 numgen inc mod 50 == 49 drop"
	client bw,size=64k,count=20,max_retransmits=100000
	exits 1 client bw,size=64k,count=20,max_retransmits=0
	holds '.errno == "ERANGE" and (. as $r | .error | startswith("\($r.transport.retransmitted) packets"))'
}

source_ports() {
	serve
	on node02 nft -f - <<<'table inet seen { set ports { type inet_service; flags dynamic; }; chain in { type filter hook input priority 0;
		udp dport 4791 udp sport != 4791 add @ports { udp sport }; }; }'
	client bw,qps=8,count=64
	same "$(on node02 nft -j list set inet seen ports | jq '.nftables[].set.elem | values | length')" 8
}

cures() {
	start_listener
	second_nic
	finds same_subnet --device roce0
	finds wrong_interface --device roce0 --src 192.0.2.9 192.0.2.2
	paste_cure node01
	on node02 ip neigh flush all
	finds none --device roce0
	finds none --device roce0 --src 192.0.2.9 192.0.2.2

	on node02 ip link set eth0 mtu 1500
	finds mtu_mismatch --device roce0 192.0.2.2
	paste_cure node02
	finds none --device roce0 192.0.2.2
}

routed_cure() {
	start_listener
	second_nic
	on node02 "ip addr add 203.0.113.2/32 dev eth0"
	on node01 ip route add 203.0.113.0/24 via 192.0.2.2 dev eth0
	finds wrong_interface --device roce0 --src 192.0.2.9 203.0.113.2
	paste_cure node01
	on node02 ip neigh flush all
	finds none --device roce0 --src 192.0.2.9 203.0.113.2
}

rejects() {
	rule node02 "reject with icmpx admin-prohibited"
	finds blocked --device roce0 192.0.2.2
}

taken_port() {
	serve
	start_listener
	finds none --device roce0 192.0.2.2
	holds 'any(.checks[]; test("only against its server on port 9999"))'
}

ordinary_user() {
	local nobody="setpriv --reuid 65534 --regid 65534 --clear-groups krpingd doctor"
	finds no_listener --device roce0 192.0.2.2
	on node02 "exec $nobody --listen --device roce0" >"$tmp/listener" &
	await grep -qs listening "$tmp/listener"
	on node01 "$nobody --json --device roce0 192.0.2.2" >"$tmp/report"
	holds '.verdict == "passed" and (.checks[0] | test("roce0"))'
	kill $!
	wait $!
}

$1
echo "ok - $*"
