#!/bin/sh
# roce0 between two hosts in network namespaces: a smaller MTU, the TOS, ECN marks, and 2% loss.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
need root
need /bin/ip
need nft

if [ "${1:-}" != inside ]; then
	# shellcheck disable=SC2086
	unshare --net --mount $TEST_SH "$0" inside
	exit
fi
export KRPINGD_DEVICE=roce0
mount -t tmpfs run /run
/bin/ip netns add far
/bin/ip link set lo up
/bin/ip link add near up type veth peer name eth0 netns far
/bin/ip addr add 192.0.2.1/24 dev near
/bin/ip addr add 2001:db8::1/64 dev near nodad
/bin/ip -n far addr add 192.0.2.2/24 dev eth0
/bin/ip -n far addr add 2001:db8::2/64 dev eth0 nodad
/bin/ip -n far link set eth0 up mtu 9000
/bin/ip -n far link set lo up
start_daemon
krping "server,addr=0.0.0.0,port=1,persist,background,name=four"
krping "server,addr=::,port=1,persist,background,name=six"

# from_far ADDR OPTIONS
from_far() { /bin/ip netns exec far krpingd run --json "client,addr=$1,port=1,validate,$2" >"$tmp/result" 2>"$tmp/said" || fail "$(cat "$tmp/said")"; }
# rules RULE...: for the RoCE packets that come here, and those that leave.
rules() {
	nft flush ruleset
	nft add table inet test
	for hook in prerouting postrouting; do
		nft add chain inet test "$hook" "{ type filter hook $hook priority 0; }"
		for rule; do nft "add rule inet test $hook udp dport 4791 $rule"; done
	done
}

# Only packets with the TOS get through, and the client must come down to this end's MTU.
rules "ip dscp != 26 @th,64,8 != 0x64 drop" "ip6 dscp != 26 @th,64,8 != 0x64 drop"
for addr in 192.0.2.1 2001:db8::1; do
	for test in count=3 count=20,bw count=3,rlat; do
		from_far "$addr" "size=300k,tos=0x68,$test"
		has "$tmp/result" '"out_of_sequence":0,"icrc_errors":0,'
	done
done

rules "ip ecn ect0 ip ecn set ce"
from_far 192.0.2.1 size=100k,count=3,tos=2
has "$tmp/result" '"ecn_marks":[1-9][0-9]*,"cnps_sent":[1-9][0-9]*,"cnps_received":[1-9]'

rules "numgen random mod 50 == 0 drop"
from_far 192.0.2.1 size=20k,count=30
has "$tmp/result" '"iterations":30,.*"retransmitted":[1-9]'
from_far 2001:db8::1 size=20k,count=10

# A client in another process can share the machine with a wildcard, and a second server cannot.
nft flush ruleset
krpingd run client,addr=127.0.0.1,port=1,count=1 >/dev/null
krping client,addr=127.0.0.1,port=1,count=1
for addr in 0.0.0.0 127.0.0.2; do
	exits 1 krpingd run "server,addr=$addr,port=2" 2>"$tmp/said"
	has "$tmp/said" EADDRINUSE
done
exits 1 krpingd run client,addr=127.0.0.2,port=1,src=127.0.0.1 2>"$tmp/said"
has "$tmp/said" EADDRINUSE
refused EADDRNOTAVAIL "this machine" server,addr=192.0.2.9,port=2
ctl four stop
ctl six stop

# A wildcard can also follow an address of the same daemon.
krping server,addr=127.0.0.1,port=2,background,name=first
krping server,addr=0.0.0.0,port=1,background,name=second
krping client,addr=127.0.0.1,port=1,count=1
krping client,addr=127.0.0.1,port=2,count=1
ctl first wait
ctl second wait

# Under loss an atomic is done once, and a datagram is counted.
rules "numgen inc mod 25 == 7 drop"
for test in "atomic_bw --validate:0" "send_bw -c UD:1"; do
	echo "${test%:*} -n 200 -e --background --name near" >"$mnt/perftest"
	# shellcheck disable=SC2086
	exits "${test#*:}" /bin/ip netns exec far krpingd perftest ${test%:*} -n 200 -e 192.0.2.1 >"$tmp/said" 2>&1
done
has "$tmp/said" "8 of 200 datagrams were lost"
await result_shows near '"state":"failed".*"lost":8,'
