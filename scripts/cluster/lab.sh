#!/usr/bin/env bash
# Tests the lab's own model NICs: they must pass and fail where real NICs would. ONLY=REGEX picks some of the cases.
# shellcheck disable=SC2317,SC2016
# shellcheck source=scripts/cluster/lib.sh
. "${0%/*}/lib.sh"
if [[ ! ${CLUSTER_DIR:-} ]]; then
	on_profile() { printf "%s $1\n" "${@:2}" | MODELNIC_PROFILE=${1#default} AT_ONCE=2 each_in_a_cluster --nics 2 3; }
	set -e
	on_profile default by_lid cables partitions needs_grh lossy_port pacing killed
	on_profile mlx5 cables routed dead_dscp wrong_neighbour small_mtu lossless ipv6
	on_profile irdma cables routed small_mtu
	echo launched mlx5 | MODELNIC_PROFILE=mlx5 each_in_a_cluster --ssh --nics 2 --slurm 3
	exit
fi
need ib_write_bw
export MODELNIC_CM_TIMEOUT=20
port=10000
is_listening() { [[ $(on node02 ss -Hltn "sport = :$port") ]]; }

# between PROGRAM FLAG...: runs a perftest from node01 to node02, and returns the client's status. Its side channel is on mgmt0.
# $server_flags are added for the server, and $limit is the time in which the client must end.
between() {
	local status=0 server
	port=$((port + 1))
	on node02 exec timeout 60 "$@" -F -p $port "${server_flags:-}" >"$tmp/server" 2>&1 &
	server=$!
	await is_listening
	on node01 exec timeout "${limit:-60}" "$@" -F -p $port node02 >"$tmp/log" 2>&1 || status=$?
	kill "$server" 2>/dev/null || true
	wait "$server" || true
	return "$status"
}
debian() { between "ib_$1" "${@:2}"; }
ours() { between krpingd perftest "$@"; }
fails() { if "$@"; then fail "$case_name: $* passed"; fi; }

# pings ADDRESS [OPTIONS]: connects from node01 to that address of node02 through the connection manager.
pings() {
	local status=0 server
	port=$((port + 1))
	on node02 exec krpingd run "server,addr=$1,port=$port" >"$tmp/server" 2>&1 &
	server=$!
	on node01 exec timeout 60 krpingd run --json "client,addr=$1,port=$port,wait=20,${2:-count=10}" \
		>"$tmp/report" 2>"$tmp/log" || status=$?
	kill "$server" 2>/dev/null || true
	wait "$server" || true
	return "$status"
}
port_is() { on "$1" krpingd devices --json | jq -e ".[] | select(.name == \"$2\") | .ports[0].state == \"$3\"" >/dev/null; }
switch_rule() { nft -f - <<<"table bridge fault { chain pass { type filter hook forward priority 0; $1; }; }"; }

by_lid() {
	for node in node01 node02; do on $node 'ip addr flush dev model0; ip link set model0 down'; done
	debian write_bw -n 200
	debian send_lat -c UD
	limit=5 server_flags="-d model1" fails debian write_bw -n 200 -d model0
	has "$tmp/log" "Failed status 12"
	ip link set node02-1 master rail0
	server_flags="-d model1" debian write_bw -n 200 -d model0
	on node02 modelnic drop-sl model0 3
	fails debian write_bw -n 200 -S 3
	debian write_bw -n 200 -S 2
}

cables() {
	pings 198.18.1.2
	on node02 modelnic down model1
	port_is node02 model1 down
	port_is node02 model0 active
	port_is node01 model1 active
	fails pings 198.18.1.2
	pings 198.18.0.2
	on node02 modelnic up model1
	pings 198.18.1.2
	ip link set node03-0 down
	port_is node03 model0 down
	on node03 ip link set model1 down
	if [[ $MODELNIC_PROFILE ]]; then
		port_is node03 model1 down
	else
		port_is node03 model1 active
		on node03 modelnic init model1
		port_is node03 model1 init
	fi
	on node02 'modelnic remove model0; echo 9 >/sys/class/net/model1/statistics/rx_crc_errors; ip link add extra type veth peer extra2'
	same "$(on node02 'cd /sys/class; echo infiniband/* pci/* net/*/mtu')" \
		"infiniband/model1 pci/0000:31:00.0 $(echo net/{eth0,extra,extra2,lo,mgmt0,model0,model1}/mtu)"
	same "$(for node in node01 node02; do on $node cat /sys/class/net/model1/statistics/rx_crc_errors; done | xargs)" "0 9"
	krpingd devices >"$tmp/out"
	lacks "$tmp/out" ^model
}

partitions() {
	on node02 modelnic partition model0
	debian write_bw -n 200
	fails pings 198.18.0.2
	on node01 modelnic partition model0
	fails debian write_bw -n 200
	debian write_bw -n 200 --pkey_index 1
	pings 198.18.0.2
	same "$(on node01 'cat /sys/class/infiniband/model0/ports/1/pkeys/* /sys/class/net/model0/pkey' | xargs)" "0x7fff 0x8001 0x8001"
}

needs_grh() {
	for node in node01 node02; do on $node modelnic needs-grh model0; done
	limit=5 fails debian write_bw -n 200
	has "$tmp/log" "Failed to modify QP"
	debian write_bw -n 200 -x 0
	debian send_lat -c UD -x 0
	pings 198.18.0.2
}

lossy_port() {
	on node02 modelnic lose model0 20
	limit=2 fails debian send_lat -c UD
	debian send_lat
}

# A busy machine may be too slow for the full rate, so only the slow port has a lower bound.
pacing() {
	pings 198.18.0.2 bw,size=64k,count=10000
	holds '.gbps <= 10 and .path.rate_gbps == 10'
	on node02 modelnic slow model0 1
	for op in write read; do
		pings 198.18.0.2 bw,size=64k,count=2000,op=$op
		holds '.gbps > 0.8 and .gbps <= 1 and .path.rate_gbps == 10'
	done
}

# Together the killed clients have more QPs than the tables have room for.
killed() {
	local round
	for round in 1 2 3 4; do
		port=$((port + 1))
		on node02 exec ib_write_bw -F -p $port -q 2500 -t 1 -s 128 -D 60 >"$tmp/server" 2>&1 &
		local server=$!
		await is_listening
		on node01 exec stdbuf -oL ib_write_bw -F -p $port -q 2500 -t 1 -s 128 -D 60 node02 >"$tmp/log$round" 2>&1 &
		await grep -qs '#bytes' "$tmp/log$round"
		kill -KILL $server $!
		wait 2>/dev/null
	done
	debian write_bw -n 200
}

# Each NIC has a /31 link to the head, which routes. Each NIC has one route, at a metric of its own, and there are no rules.
routed() {
	echo 1 >/proc/sys/net/ipv4/ip_forward
	for n in 1 2; do
		for rail in 0 1; do
			ip link set "node0$n-$rail" nomaster
			ip addr add "198.19.$rail.$((2 * n))/31" dev "node0$n-$rail"
			on "node0$n" "ip addr flush dev model$rail scope global; ip addr add 198.19.$rail.$((2 * n + 1))/31 dev model$rail
				ip route add 198.19.0.0/16 via 198.19.$rail.$((2 * n)) metric $((100 + rail))"
		done
	done
	pings 198.19.1.5
	holds '.device == "model0"'
	ip link set node01-0 down
	ip link set node02-0 down
	pings 198.19.1.5 count=10,src=198.19.1.3
	holds '.device == "model1"'
	on node02 ip route del 198.19.0.0/16 metric 101
	fails pings 198.19.1.5 count=10,src=198.19.1.3
	has "$tmp/log" UNREACHABLE
}

dead_dscp() {
	switch_rule "ip dscp 26 drop"
	pings 198.18.0.2 count=10,tos=96
	fails pings 198.18.0.2 count=10,tos=104
	has "$tmp/log" UNREACHABLE
	ours write_bw -n 200 --tclass 96
	fails ours write_bw -n 200 --tclass 104
	has "$tmp/log" retr
	ours send_lat -c UD --tclass 96
	limit=2 fails ours send_lat -c UD --tclass 104
}

wrong_neighbour() {
	pings 198.18.0.2
	on node01 ip neigh replace 198.18.0.2 dev model0 lladdr 02:00:00:00:00:03
	fails pings 198.18.0.2
	has "$tmp/log" UNREACHABLE
	on node01 ip neigh del 198.18.0.2 dev model0
	pings 198.18.0.2
	switch_rule "ether type arp drop"
	fails pings 198.18.1.2
	has "$tmp/log" ADDR_ERROR
}

small_mtu() {
	ip link set node02-0 mtu 1500
	pings 198.18.0.2 count=10,size=1000
	fails pings 198.18.0.2 count=10,size=8000
	for node in node01 node02; do on $node ip link set model0 mtu 1500; done
	pings 198.18.0.2 count=10,size=8000
}

# One lost datagram would stop this test, whose ends keep the cores busy.
lossless() { ours send_bw -c UD -n 100000 -r 16000 -s 2048 && ours send_lat -c UD -n 500; }

ipv6() {
	for n in 1 2; do on "node0$n" ip addr add "2001:db8::$n/64" dev model0 nodad; done
	MODELNIC_CM_TIMEOUT=1000 pings 2001:db8::2 count=10,size=8000 # Neighbour discovery waits for the link-local addresses.
	holds '.path.gid == "2001:db8::1"'
}

launched() {
	on node02 'echo 9 >/sys/class/infiniband/model0/ports/1/counters/symbol_error'
	local show='cat /sys/class/infiniband/model0/ports/1/counters/symbol_error'
	same "$(ssh -n node01 "$show") $(ssh -n node02 "$show") $(srun -w node02 sh -c "$show" </dev/null)" "0 9 9"
	for launcher in ssh slurm; do
		krpingd fabric --hosts "$CLUSTER_NODES" --launcher $launcher --json "$tmp/report" >"$tmp/log" 2>&1 || true
		holds '([.endpoints[].device] | unique == ["model0", "model1"]) and (.pairs | length == 12 and all(.state == "passed"))'
	done
}

"$1"
echo "ok - lab: $*"
