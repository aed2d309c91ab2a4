# shellcheck shell=bash
# Our rping against the real one, in both roles. Each end's output is compared with that of two real ends.
# shellcheck disable=SC2154

# in_guest_to NAME COMMAND: keeps the two streams apart. The real rping may hang at its end.
in_guest_to() { guest "cd $LAB_DIR && timeout 60 stdbuf -oL $2 >$1.out 2>$1.err"; }
here_to() { (cd "$LAB_DIR" && $2 >"$1.out" 2>"$1.err"); }
real_to() { in_guest_to "$1" "rping $2" || true; }

guest_listens() { guest "rdma resource show cm_id" | grep -q "LISTEN.*:$port\b"; }
host_listens() { ss -Hlntu | grep -q ":\($port\|4791\) "; }

# same_as_real ROLE NAME: -d adds lines, which have addresses in them.
same_as_real() {
	local keep=''
	[[ $flags != *-d* ]] || keep='ping data: '
	diff <(grep "$keep" "$LAB_DIR/real-$1.out") <(grep "$keep" "$LAB_DIR/$2.out") | cut -c -100 >"$tmp/diff"
	[[ ! -s $tmp/diff ]] || fail "the $1's output differs with $flags: $(head "$tmp/diff")"
	has "$LAB_DIR/$2.out" 'ping data: rdma-ping-'
}

# pairs_with_real RUN DEVICE ADDR LISTENS: ours is started by RUN, and can be reached at ADDR.
pairs_with_real() {
	local ours="$rping_link --device $2 -q" # with which two real ends do not connect on siw
	port=$((port + 1))
	real_to server "-s $flags -a 0.0.0.0 -p $port" &
	await guest_listens
	"$1" client "$ours -c $flags -a $LAB_GUEST -p $port" || fail "our client on $2: $(cat "$LAB_DIR/client.err")"
	wait $!
	same_as_real client client
	same_as_real server server
	same "$(cat "$LAB_DIR/client.err")" "client DISCONNECT EVENT..."

	port=$((port + 1))
	"$1" server "$ours -s $flags -a 0.0.0.0 -p $port" &
	await "$4"
	real_to client "-c $flags -a $3 -p $port"
	wait $! || fail "our server on $2: $(cat "$LAB_DIR/server.err")"
	same_as_real client client
	same_as_real server server
	same "$(cat "$LAB_DIR/server.err")" $'server DISCONNECT EVENT...\nwait for RDMA_READ_ADV state 10'
	echo "ok - rping $flags on $2, in both roles, prints what the real one does"
}

# On siw a real server can miss the first message of a real client.
real_pair() {
	port=$((port + 1))
	real_to real-server "-s $flags -a 0.0.0.0 -p $port" &
	await guest_listens
	real_to real-client "-c $flags -a $LAB_GUEST -p $port"
	wait $!
	grep -q '^ping data: ' "$LAB_DIR/real-client.out"
}

# against_real_rping SOFTWARE_DEVICE KERNEL_DEVICE
against_real_rping() {
	local flags
	rping_link=$LAB_DIR/rping
	ln -sf "$(type -P krpingd)" "$rping_link"
	for flags in "-vV -C100 -d" "-vV -C3 -S 65535"; do
		real_pair || real_pair || real_pair || fail "two real ends do not pass"
		pairs_with_real here_to "$1" "$LAB_HOST" host_listens
		pairs_with_real in_guest_to "$2" "$LAB_GUEST" guest_listens
	done

	for flags in "" -x "-s -S 22" "-s -S 65536" "-c -C -1"; do
		same "$(here_to ours "$rping_link $flags" || echo $?)" "$(in_guest_to real "rping $flags" || echo $?)"
		cmp "$LAB_DIR"/{ours,real}.out
		cmp "$LAB_DIR"/{ours,real}.err
	done
	echo "ok - bad flags give the real rping's messages and status"
}
