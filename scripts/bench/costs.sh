# shellcheck shell=bash
# The rows of compare that count a client's work, and so do not depend on the machine's speed. Valgrind counts the
# instructions in user space. It slows the client so much that an answer is nearly always there at the first look, so
# spinning adds little. Each figure is the difference between a long run and a short one, over that in round trips.
# shellcheck disable=SC2034,SC2154

# counted COMMAND...: leaves the instructions and the system calls of a command in files.
counted() {
	GODEBUG=asyncpreemptoff=1 valgrind --tool=cachegrind --cache-sim=no --cachegrind-out-file=/dev/null --fair-sched=yes \
		--trace-syscalls=yes --log-file="$bin/counts" "$@"
}

# These run for about so many seconds, and print the round trips.
krping_trips() {
	local at_client=(counted)
	figure ".iterations * $3" "$1" "$2,duration=$4"
}
sockperf_trips() {
	local flags=(-i "$ADDR" -p "$port" --nonblocked)
	[[ $1 == udp ]] || flags+=(--tcp)
	sockperf server "${flags[@]}" >/dev/null &
	await_port "$1"
	counted sockperf ping-pong "${flags[@]}" -m 64 -t "$2" --mps 100000 | sed -n 's/.*Total Run.*SentMessages=\([0-9]*\).*/\1/p'
	kill $!
}

# cost COMMAND...: prints the instructions and the system calls for each round trip, and the calls that found nothing.
cost() {
	local seconds
	for seconds in 1 3; do
		port=$((port + 1))
		echo "$("$@" "$seconds")" "$(awk '/^SYSCALL/ && !/\.\.\. \[async\] -->|clock_gettime/ { calls++ } /Failure\(0xb\)/ { empty++ }
			/I +refs:/ { gsub(",", ""); instructions = $NF } END { print instructions, calls, empty + 0 }' "$bin/counts")"
	done | awk 'NR == 1 { split($0, short) } END { for (i = 2; i <= 4; i++) printf " %.*f |", i == 2 ? 0 : 2, ($i - short[i]) / ($1 - short[1]) }'
}

count_costs() {
	ip link set lo up
	printf '| A client | Instructions | System calls | Of those, found nothing |\n| --- | --- | --- | --- |\n'
	echo "| sockperf on TCP |$(cost sockperf_trips tcp)"
	echo "| iwarp0 rlat,poll |$(cost krping_trips poll rlat 1)"
	echo "| iwarp0 validated ping, a third of one |$(cost krping_trips "" validate 3)"
	echo "| sockperf on UDP |$(cost sockperf_trips udp)"
	echo "| roce0 rlat,poll |$(cost krping_trips dev=roce0,poll rlat 1)"
}
