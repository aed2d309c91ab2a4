# shellcheck shell=bash
# The rows of compare for the software devices, beside tools that use plain sockets: on loopback, and between two nodes.
# shellcheck disable=SC2154,SC2317

# sockperf_round_trip tcp|udp [TIMES]: microseconds, spinning.
sockperf_round_trip() {
	local flags=(-i "$ADDR" -p "$port" --nonblocked)
	[[ $1 == udp ]] || flags+=(--tcp)
	sockperf server "${flags[@]}" >/dev/null &
	await_port "$1"
	sockperf ping-pong "${flags[@]}" -m 64 -t 1 --full-rtt | awk -v n="${2:-1}" '/percentile 50/ { print n * $NF }'
	kill $!
}

iperf3_gigabytes() {
	"${at_server[@]}" iperf3 -s -1 -B "$ADDR" -p "$port" >/dev/null &
	await_port tcp
	"${at_client[@]}" iperf3 -c "$ADDR" -p "$port" -t 1 -J | jq '.end.sum_received.bits_per_second / 8e9'
	wait $!
}

fi_round_trip() { # it gives the mean of one way
	fi_pingpong -p tcp -e msg -d lo -S 64 -I 50000 -B "$port" >/dev/null &
	await_port tcp
	fi_pingpong -p tcp -e msg -d lo -S 64 -I 50000 -P "$port" "$ADDR" | awk '$1 == 64 { print 2 * $(NF - 1) }'
	wait $!
}

# ucx TEST COUNT AWK_EXPRESSION
ucx() {
	export UCX_TLS=tcp UCX_NET_DEVICES=lo
	ucx_perftest -p "$port" >/dev/null &
	await_port tcp
	ucx_perftest "$ADDR" -p "$port" -t "$1" -s 64 -n "$2" | awk "\$1 == \"Final:\" { print $3 }"
	wait $!
}

kdapltest_gigabytes() {
	krpingd kdapltest -T S -n "$port" >/dev/null &
	krpingd kdapltest -T P -s "$ADDR" -n "$port" -i 60000 RW 65536 --json 2>/dev/null | jq -e '.bytes_per_second / 1e9'
	krpingd kdapltest -T Q -s "$ADDR" -n "$port" >/dev/null
	wait $!
}

# write_bw_gigabytes DEVICE QPS: unlike those of qps=, perftest's QPs share one CQ.
write_bw_gigabytes() {
	local flags=(-d "$1" -q "$2" -p "$port" -n $((100000 / $2)) --report_gbits -R)
	krpingd perftest write_bw "${flags[@]}" >/dev/null &
	krpingd perftest write_bw "${flags[@]}" "$ADDR" | awk '$1 == 65536 { print $4 / 8 }'
	wait $!
}

# pings_of_processes COUNT: thousands of pings a second, with a process for each end.
pings_of_processes() {
	local i
	for ((i = 0; i < $1; i++)); do krpingd run "server,addr=127.0.1.$((i + 1)),port=$port" >/dev/null & done
	for ((i = 0; i < $1; i++)); do krpingd run --json "client,addr=127.0.1.$((i + 1)),port=$port,wait=60,duration=3" 2>/dev/null & done | overall_rate
	wait
}

# pings_of_daemon COUNT: the same with every end in one daemon.
pings_of_daemon() {
	# shellcheck disable=SC2016
	krpingd exec -- sh -ec '
		echo "server,addr=$1,port=$2,persist,background" >/proc/krping
		for i in $(seq "$3"); do echo "client,addr=$1,port=$2,duration=2" >/proc/krping & done
		wait
		grep "\"role\":\"client\"" /proc/krpingd/results' - "$ADDR" "$port" "$1" | overall_rate
}

# The time runs from the first client's start to the last one's end.
overall_rate() {
	jq -es 'map(.at = (.started | sub("\\..*"; "Z") | fromdate) + (.started | capture("(?<f>\\.[0-9]+)").f | "0" + . | tonumber))
		| select(all(.state == "passed")) | (map(.iterations) | add) / ((map(.at + .seconds) | max) - (map(.at) | min)) / 1000'
}

idle_percent() {
	local daemon before
	daemon=$(krpingd --mount "$bin/proc" --detach | sed 's/.* //')
	ticks() { awk '{ print $14 + $15 }' "/proc/$daemon/stat"; }
	echo "server,addr=$ADDR,port=$port,persist,background" >"$bin/proc/krping"
	for _ in {1..1000}; do echo "client,addr=$ADDR,port=$port,interval=1000,background" >"$bin/proc/krping"; done
	before=$(ticks)
	sleep 60 # twice the timeout, whose timers are part of the cost
	awk "BEGIN { print ($(ticks) - $before) * 100 / $(getconf CLK_TCK) / 60 }"
	kill "$daemon"
	while [[ -e $bin/proc ]]; do sleep 0.1; done
}

steal() { awk '$1 == "cpu" { print $9 }' /proc/stat; }

on_loopback() {
	local p50=.latency_us.p50 gigabytes='".bytes_per_second / 1e9"'
	local before=$SECONDS stolen
	stolen=$(steal)
	ip link set lo up
	heading
	compare "rlat,poll p50 and sockperf, µs" "figure $p50 poll rlat,duration=1" "sockperf_round_trip tcp"
	compare "rlat,poll p50 and fi_pingpong, µs" "figure $p50 poll rlat,duration=1" fi_round_trip
	compare "wlat,poll p50 and ucp_put_lat, µs" "figure $p50 poll wlat,duration=1" "ucx ucp_put_lat 30000 '2 * \$3'"
	compare "validated ping p50 and 3 × sockperf, µs" "figure $p50 '' validate,duration=1" "sockperf_round_trip tcp 3"
	compare "bw,size=64k and iperf3, GB/s" "figure $gigabytes size=64k bw,duration=1" iperf3_gigabytes
	compare "bw,size=64k,crc and iperf3, GB/s" "figure $gigabytes size=64k bw,crc,duration=1" iperf3_gigabytes
	compare "bw,size=64 and ucp_put_bw, 1000 messages/s" "figure '.iterations / .seconds / 1000' '' bw,duration=1" "ucx ucp_put_bw 150000 '\$NF / 1000'"
	compare "kdapltest RW 65536 and bw, GB/s" kdapltest_gigabytes "figure $gigabytes size=64k bw,count=60000"
	compare "roce0 rlat,poll p50 and sockperf on UDP, µs" "figure $p50 dev=roce0,poll rlat,duration=1" "sockperf_round_trip udp"
	compare "roce0 bw,size=64k and iwarp0, GB/s" "figure $gigabytes dev=roce0,size=64k bw,duration=1" "figure $gigabytes size=64k bw,duration=1"
	local device qps
	for device in iwarp0 roce0; do
		for qps in 9 64; do
			compare "$device bw,size=64k with qps=$qps and qps=8, GB/s" \
				"figure $gigabytes dev=$device,size=64k bw,duration=1,qps=$qps" "figure $gigabytes dev=$device,size=64k bw,duration=1,qps=8"
			compare "$device ib_write_bw with -q $qps and -q 8, GB/s" "write_bw_gigabytes $device $qps" "write_bw_gigabytes $device 8"
		done
	done
	compare "100 pairs and 1 in a daemon, 1000 pings/s" "pings_of_daemon 100" "pings_of_daemon 1"
	compare "100 pairs and 1 as processes, 1000 pings/s" "pings_of_processes 100" "pings_of_processes 1"
	if [[ idle =~ ${ONLY:-.} ]]; then printf '| 1,000 idle connections, %% of a core | %.2f | | | |\n' "$(idle_percent)"; fi
	echo "The hypervisor took $((($(steal) - stolen) * 100 / $(getconf CLK_TCK) / $(nproc) / (SECONDS - before + 1)))% of the time."
}

between_nodes() {
	ADDR=192.0.2.2 at_server=(ip netns exec node02) at_client=(ip netns exec node01)
	local gigabytes='".bytes_per_second / 1e9"' resent=$bin/resent
	rows() {
		compare "iwarp0 bw,size=64k and iperf3$1, GB/s" "figure $gigabytes size=64k bw,duration=1" iperf3_gigabytes
		compare "roce0 bw,size=64k and iperf3$1, GB/s" roce0_gigabytes iperf3_gigabytes
	}
	roce0_gigabytes() { figure '"\(.bytes_per_second / 1e9) \(.transport.retransmitted)"' dev=roce0,size=64k bw,duration=1 | tee -a "$resent" | cut -d ' ' -f 1; }
	: >"$resent"
	heading
	rows ""
	ip link set node01 nomaster && ip link set node02 nomaster
	read -r _ < <(exec delay 500us node01 node02) # it ends with the cluster
	rows ", 1 ms apart"
	awk '{ sum += $2 } END { if (NR) print "In " NR " runs roce0 sent " sum " packets again." }' "$resent"
}
