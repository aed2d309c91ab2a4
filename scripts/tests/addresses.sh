#!/bin/sh
# Addresses as people give them, between two hosts in network namespaces, and dat.conf as sites have it.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
need root
need /bin/ip

if [ "${1:-}" != inside ]; then
	# shellcheck disable=SC2086
	unshare --net --mount --uts $TEST_SH "$0" inside
	exit
fi
mount -t tmpfs run /run
/bin/ip netns add far
/bin/ip link set lo up
/bin/ip link add eth0 up type veth peer name eth0 netns far
/bin/ip -n far link set eth0 up
/bin/ip addr add 192.0.2.1/24 dev eth0
/bin/ip addr add 192.0.2.7/24 dev eth0 label eth0:1
/bin/ip -n far addr add 192.0.2.2/24 dev eth0
for prefix in 2001:db8 fe80; do
	/bin/ip addr add "$prefix::1/64" dev eth0 nodad
	/bin/ip -n far addr add "$prefix::2/64" dev eth0 nodad
done
mkdir /run/upper /run/work
mount -t overlay etc -o lowerdir=/etc,upperdir=/run/upper,workdir=/run/work /etc
rm -f /etc/hosts /etc/dat.conf /etc/rdma/dat.conf
printf '192.0.2.1 node1\n2001:db8::1 node1\n' >/etc/hosts
hostname node1
far() { /bin/ip netns exec far krpingd "$@" >"$tmp/said" 2>&1; }

start_daemon
for device in iwarp0 roce0; do
	krping "server,dev=$device,addr=::,port=1,persist,background,name=$device"
	for addr in fe80::1%eth0 '[2001:db8::1]' node1; do far run "client,dev=$device,addr=$addr,port=1,count=30,validate"; done
	exits 1 far run "client,dev=$device,addr=192.0.2.1,port=1,wait=0"
	has "$tmp/said" ECONNREFUSED
	ctl "$device" stop
done
exits 2 far run client,addr=fe80::1,port=1
has "$tmp/said" 'EINVAL: .*needs its interface, as in fe80::1%eth0'
exits 1 far run client,dev=roce0,addr=fe80::1,port=1
has "$tmp/said" 'EOPNOTSUPP: .*%'
krping server,addr=::,port=7174,background,name=rping
far rping -c -a node1 -C 1
ctl rping wait

entry() { echo "$1 u2.0 nonthreadsafe ${3:-default} libdaplofa.so.2 dapl.2.0 \"$2\" \"\""; }
opens() { krpingd kdapltest -T L -D "$1" -m 1 limit_pz >"$tmp/said" 2>&1; }
exits 1 opens site
has "$tmp/said" '/etc/dat.conf.*/etc/rdma/dat.conf'
mkdir -p /etc/rdma
{
	entry site "node1 0"
	entry label "eth0:1 0" nondefault
	entry 0 "gone0 0"
} >/etc/rdma/dat.conf
opens site
opens label
exits 1 opens 0
has "$tmp/said" 'no device or interface gone0'
exits 1 opens other
has "$tmp/said" /etc/rdma/dat.conf
krpingd devices >"$tmp/said"
has "$tmp/said" '^site .* addrs=192.0.2.1,2001:db8::1'
has "$tmp/said" '^label .* addrs=192.0.2.7'
entry debian "eth0 0" >/etc/dat.conf
opens debian
exits 1 opens site
