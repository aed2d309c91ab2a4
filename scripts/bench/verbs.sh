# shellcheck shell=bash
# The rows of compare that stand beside perftest: in the lab's guest, and on a NIC or its model.
# shellcheck disable=SC2154

# perftest PROGRAM SIZE COUNT AWK_EXPRESSION
perftest() {
	"$1" -R -F -p "$port" -s "$2" -n "$3" >/dev/null 2>&1 &
	until rdma resource show cm_id | grep -q ":$port\b"; do sleep 0.1; done
	"$1" -R -F -p "$port" -s "$2" -n "$3" "$ADDR" 2>&1 | awk "\$1 == $2 && \$2 == $3 { print $4 }"
	wait $!
}

# rxe has port 4791 in the guest's own namespace. This loopback gets the MTU that rxe0 has.
krping_apart() {
	# shellcheck disable=SC2016
	unshare --net bash -ec '. scripts/bench/lib.sh; ADDR=127.0.0.1; ip link set lo up mtu 1500; figure "$@"' - "$@"
}

in_guest() {
	ADDR=$LAB_GUEST
	local run
	for device in "$@"; do
		run=figure
		[[ $device != roce0 ]] || run=krping_apart
		compare "$device rlat,poll p50 and ib_read_lat on $1, µs" "$run .latency_us.p50 dev=$device,poll rlat,count=500" "perftest ib_read_lat 64 500 '\$5'"
		compare "$device bw,size=64k and ib_write_bw on $1, MB/s" "$run '.bytes_per_second / 1e6' dev=$device,size=64k bw,count=300" \
			"perftest ib_write_bw 65536 300 '\$4 * 1.048576'"
	done
}

# [is_ours=1] ib TEST AWK_EXPRESSION FLAG...: a figure from the last line of perftest, or of krpingd's. It swaps its parameters over TCP.
ib() {
	local program=("ib_$1") flags=(-d "$device" -F -p "$port" --report_gbits "${@:3}")
	[[ ! ${is_ours:-} ]] || program=(krpingd perftest "$1")
	"${program[@]}" "${flags[@]}" >/dev/null 2>&1 &
	await_port tcp
	"${program[@]}" "${flags[@]}" 127.0.0.1 2> >(grep -v 'inline feature' >&2) | awk "\$1 + 0 > 0 && NF >= 5 { print $2 }"
	wait $!
}

# dapl FILTER ARG...: a figure from the result of a performance test.
dapl() {
	krpingd kdapltest -T S -D "${device}a" -n "$port" >/dev/null &
	krpingd kdapltest -T P -D "${device}a" -s "$ADDR" -n "$port" -m p --json "${@:2}" 2>/dev/null | jq -e "$1"
	krpingd kdapltest -T Q -D "${device}a" -s "$ADDR" -n "$port" >/dev/null
	wait $!
}

# perftest's write_lat is half of a round trip.
on_nic() {
	ADDR=$1
	device=$(krpingd devices --json | jq -er --arg a "$ADDR" 'first(.[] | select(any(.ports[]?.addrs[]?; . == $a)) | .name)')
	local p50=.latency_us.p50 rate='".iterations / .seconds / 1e6"' small=dev=$device,size=8
	heading
	compare "rlat,poll p50 and ib_read_lat, µs" "figure $p50 $small,poll rlat,count=200000" "ib read_lat '\$5' -s 8 -n 200000"
	compare "half of wlat,poll p50 and ib_write_lat, µs" "figure $p50/2 $small,poll wlat,count=200000" "ib write_lat '\$5' -s 8 -n 200000"
	compare "bw and ib_write_bw, million messages/s" "figure $rate $small bw,count=5000000" "ib write_bw '\$5' -s 8 -n 5000000"
	compare "bw and ib_write_bw -l 32 -Q 32, million messages/s" "figure $rate $small bw,count=5000000" "ib write_bw '\$5' -s 8 -n 5000000 -l 32 -Q 32"
	compare "bw,size=64k and ib_write_bw, Gb/s" "figure .gbps dev=$device,size=64k bw,count=200000" "ib write_bw '\$4' -s 65536 -n 200000"
	compare "bw,op=read,size=64k and ib_read_bw, Gb/s" "figure .gbps dev=$device,size=64k bw,op=read,count=200000" "ib read_bw '\$4' -s 65536 -n 200000"
	compare "bw,op=send,size=64k and ib_send_bw, Gb/s" "figure .gbps dev=$device,size=64k bw,op=send,count=200000" "ib send_bw '\$4' -s 65536 -n 200000"
	compare "kdapltest RR 8 p50 and ib_read_lat, µs" "dapl $p50 -i 200000 RR 8" "ib read_lat '\$5' -s 8 -n 200000"
	compare "kdapltest RW 65536 and ib_write_bw, Gb/s" "dapl .gbps -i 100000 RW 65536" "ib write_bw '\$4' -s 65536 -n 100000"

	local test size qps
	for test in write read send atomic; do
		for size in 8 65536; do
			[[ $test != atomic || $size == 8 ]] || continue
			stand_in "µs" "${test}_lat" 5 "-s $size" $((size == 8 ? 200000 : 20000))
			for qps in 1 4; do
				if ((size == 8)); then
					stand_in "million messages/s" "${test}_bw" 5 "-s 8 -q $qps" $((4000000 / qps))
				else
					stand_in "Gb/s" "${test}_bw" 4 "-s $size -q $qps" $((200000 / qps))
				fi
			done
		done
	done
}

# stand_in UNIT TEST COLUMN FLAGS COUNT: krpingd's program beside the real one, with the same flags.
stand_in() { compare "ib_$2 $4, $1" "is_ours=1 ib $2 '\$$3' $4 -n $5" "ib $2 '\$$3' $4 -n $5"; }

on_gpu() {
	ADDR=$1 device=model0 is_ours=1
	local test large=size=64k,count=200000 small=size=8,inline=0,count=5000000 rate='".iterations / .seconds / 1e6"'
	heading
	compare "bw,size=64k, Gb/s" "figure .gbps gpu=0 bw,$large" "figure .gbps '' bw,$large"
	compare "bw,size=8, million messages/s" "figure $rate gpu=0 bw,$small" "figure $rate '' bw,$small"
	for test in write_bw read_bw send_bw; do
		compare "ib_$test, Gb/s" "ib $test '\$4' -n 200000 --use_cuda=0" "ib $test '\$4' -n 200000"
	done
}
