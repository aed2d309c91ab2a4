# shellcheck shell=bash
# What the comparisons share. Each measurement is a function that runs a server and a client, two
# processes, and prints one number.

: "${PAIRS:=7}" "${ADDR:=127.0.0.1}"
port=20000
# These come before the commands of the two ends.
at_server=() at_client=()

# await_port tcp|udp: waits until something has the port.
await_port() {
	for _ in {1..3000}; do
		[[ $("${at_server[@]}" ss -Hln "--$1" "sport = :$port") ]] && return
		sleep 0.01
	done
	echo "nothing listens on port $port" >&2
	return 1
}

# figure FILTER BOTH_ENDS CLIENT: prints a figure from the client's result.
figure() {
	"${at_server[@]}" krpingd run "server,addr=$ADDR,port=$port,$2" >/dev/null &
	"${at_client[@]}" krpingd run --json "client,addr=$ADDR,port=$port,wait=60,$2,$3" 2> >(grep ' failed' >&2) | jq -er "select(.state == \"passed\") | $1"
	wait $!
}

median() { sort -g | awk '{ v[NR] = $1 } END { print (v[int((NR + 1) / 2)] + v[int(NR / 2) + 1]) / 2 }'; }

range() { sort -g | awk 'NR == 1 { least = $1 } END { printf "%.2f to %.2f", least, $1 }'; }

# compare NAME OURS THEIRS: a row with the medians of interleaved pairs, and the median and range of their ratios.
compare() {
	[[ $1 =~ ${ONLY:-.} ]] || return 0
	local figures='' ours theirs
	for ((pair = 0; pair < PAIRS; pair++)); do
		port=$((port + 20))
		ours=$(eval "$2")
		port=$((port + 20))
		theirs=$(eval "$3")
		figures+="$ours $theirs $(awk "BEGIN { print $ours / $theirs }")"$'\n'
	done
	column() { printf %s "$figures" | cut -d ' ' -f "$1" | median; }
	printf '| %s | %.4g | %.4g | %.2f | %.2f (%s) |\n' "$1" "$(column 1)" "$(column 2)" "$(awk "BEGIN { print $(column 1) / $(column 2) }")" \
		"$(column 3)" "$(printf %s "$figures" | cut -d ' ' -f 3 | range)"
}

heading() { printf '| Measure | krpingd | The other | Quotient | Paired |\n| --- | --- | --- | --- | --- |\n'; }
