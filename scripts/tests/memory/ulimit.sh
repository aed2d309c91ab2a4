#!/bin/bash
# Under a resource limit a test that is too large is refused, its client is told why, and the daemon goes on.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/../lib.sh"
why='bytes more would exceed .*\(--max-memory\|ulimit -[dv]\)'

refuses() {
	if krpingd "$@" >"$tmp/said" 2>&1; then fail "$* passed"; fi
	has "$tmp/said" "$why"
}
passes() { krpingd "$@" >"$tmp/said" 2>&1 || fail "$* failed: $(cat "$tmp/said")"; }
is_idle() { [ "$(wc -l <"$mnt/krping")" = 1 ]; }

# try_daemon DEVICE FLAG...: tries clients of each tool against a daemon that has 256 MiB.
try_daemon() {
	export KRPINGD_DEVICE=$1
	shift
	(ulimit -d $((256 << 10)) && exec krpingd --mount "$mnt" --log-file "$tmp/log" "$@") &
	daemon=$!
	await test -e "$mnt/krping"
	krping "server,$at,persist,background"
	# Together these are several times the limit, so each must be freed as soon as its client has left.
	for size in {1..16}; do
		passes run "client,$at,rlat,size=${size}M,count=1"
		await is_idle
	done

	for test in size=16M,qps=16 size=16M,qps=16,op=send,validate size=64k,qps=1024; do
		refuses run "client,$at,bw,count=1024,$test"
		has "$tmp/said" "the peer rejected the connection"
		await is_idle
	done
	refused "E[A-Z]*" "$why" "client,$at,bw,count=64,qps=64,txdepth=32768"

	for how in -R --port=9998; do
		[ "$KRPINGD_DEVICE" = roce0 ] || [ "$how" = -R ] || continue
		echo "write_bw $how -s 64M --bind_source_ip $ip --persist --background" >"$mnt/perftest"
		refuses perftest write_bw "$how" -s 64M "$ip"
		has "$tmp/said" "the peer gave up"
	done
	kdapltest -T S -D own -n 9000 --background
	refuses kdapltest --dat-conf "$tmp/other.conf" -T T -D own -s "$ip" -n 9000 -i 1 client SR $((128 << 20)) server SR $((128 << 20))
	has "$tmp/said" "the server refused the test"
	for limit in limit_ia limit_pz limit_evd limit_ep limit_lmr limit_size_lmr; do
		kdapltest -T L -D own -m 100000 "$limit"
	done
	passes run "client,$at,count=1"
	stop_daemon
}

own_adapter >"$tmp/dat.conf"
own_adapter | sed 's/"127[.][0-9]*/"127.15/' >"$tmp/other.conf" # Two processes cannot share an address on roce0.
try_daemon roce0 --dat-conf "$tmp/dat.conf"
try_daemon iwarp0 --dat-conf "$tmp/dat.conf" --max-memory 100G

# A server that has no memory even for perftest's side channel gives the reason in its rejection.
start_daemon --max-memory 64K
echo "write_bw -R --bind_source_ip $ip --persist --background" >"$mnt/perftest"
refuses perftest write_bw -R "$ip"
has "$tmp/said" "the peer rejected the connection"
stop_daemon

# A command with no daemon follows its limits too. The runtime reserves most of this address space as it starts.
start_daemon --max-memory 100M
echo "write_bw -R -s 1G --bind_source_ip $ip --persist --background" >"$mnt/perftest"
krping "server,$at,persist,background"
ulimit -v $((2500 << 10))
for flag in --device=iwarp0 --max-memory=100G; do
	refuses perftest write_bw -R "$flag" -s 1G "$ip"
	has "$tmp/said" "ENOMEM: .*RLIMIT_AS"
	passes run "$flag" "client,$at,size=1M,count=1"
done
