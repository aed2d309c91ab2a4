#!/usr/bin/env bash
# A device that is added, goes down or is removed affects its own sessions, and the daemon lives.
# shellcheck source=scripts/interop/guest/lib.sh
. "${0%/*}/lib.sh"
start_daemon
pair_at "$LAB_GUEST" ""
/bin/ip addr replace 198.51.100.1/24 dev dummy0
/bin/ip link set dummy0 up

add_device() {
	rdma link add extra type "${device%0}" netdev dummy0
	await grep -q '^extra .* port1=active addrs1=198.51.100.1' "$mnt/devices"
}

# endless INTERVAL: starts a pair on the extra device. A long pause shows that no traffic is needed to notice.
endless() {
	port=$((port + 1))
	krping "server,addr=198.51.100.1,port=$port,background,name=server"
	krping "client,addr=198.51.100.1,port=$port,background,name=client,interval=$1"
	await result_shows client '"device":"extra".*"iterations":[1-9]'
}
both_fail() {
	for end in server client; do
		if (ctl "$end" wait) 2>/dev/null; then fail "the $end passed"; fi
	done
	grep -q "$1" "$mnt/sessions/server/result" "$mnt/sessions/client/result" || fail "neither end says '$1'"
}

for interval in 0 1000; do
	add_device
	endless "$interval"
	/bin/ip link set dummy0 down
	both_fail '"errno":"ENETDOWN","error":"[^"]*port 1 of extra'
	refused ENETDOWN "port 1 of extra is down: check its cable" "server,addr=198.51.100.1,dev=extra"
	/bin/ip link set dummy0 up
	timeout 60 rdma link del extra # an idle daemon lets go too

	add_device
	endless "$interval"
	krping "server,addr=198.51.100.1,background,name=waiting"
	timeout 60 rdma link del extra # which waits for the daemon to let go
	both_fail '"errno":"ENODEV","error":"[^"]*removed'
	gives "No such device" "$mnt/sessions/waiting/ctl" wait
	lacks "$mnt/devices" '^extra'
done
/bin/ip addr flush dev dummy0 # for the next test in this guest
pair_at "$LAB_GUEST" ""

# A wildcard ends with the last device, whose removal waits for the daemon.
krping "server,addr=0.0.0.0,background,name=wildcard"
rdma link del "$device" &
gives "No such device" "$mnt/sessions/wildcard/ctl" wait
stop_daemon
wait $!
rdma link add "$device" type "${device%0}" netdev eth0
echo "ok - link down, removal and addition beside $device"
