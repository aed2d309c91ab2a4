# shellcheck shell=bash
# shellcheck disable=SC2154,SC2034

# dead_path OURS THEIRS: with the path cut, an idle or passive end on the guest's device fails in time, with no timeout=.
dead_path() {
	local test end ends=() said=()
	# in_guest_runs NAME OPTIONS
	in_guest_runs() {
		guest "PATH=$PATH timeout -s KILL 200 krpingd run dev=$device,timeout=0,debug,$2 2>&1" >"$tmp/$1" &
		ends+=("$!") said+=("$tmp/$1")
	}
	local device=$2
	start_daemon
	for test in interval=1000 rlat,interval=1000 wlat,interval=1000; do
		port=$((port + 1))
		in_guest_runs "server,$test" "server,addr=$LAB_GUEST,port=$port"
		krping "client,dev=$1,addr=$LAB_GUEST,port=$port,wait=60,background,$test"
	done
	krping "server,dev=$1,addr=$LAB_HOST,port=$port,background"
	in_guest_runs client "client,addr=$LAB_HOST,port=$port,interval=1000"
	for end in "${said[@]}"; do await grep -q ESTABLISHED "$end"; done

	# The keepalives of a path that lives must pass.
	SECONDS=0
	exits 124 timeout 25 tail -s 0.1 --pid "${ends[0]}" -f /dev/null
	if grep ' failed: ' "${said[@]}" "$tmp/log"; then fail "an idle test failed"; fi

	at_exit='nft delete table ip dead'
	nft -f - <<-RULES
		add table ip dead
		add chain ip dead input { type filter hook input priority 0; }
		add chain ip dead output { type filter hook output priority 0; }
		add rule ip dead input meta l4proto { tcp, udp } th sport != 2323 drop
		add rule ip dead output meta l4proto { tcp, udp } th dport != 2323 drop
	RULES
	SECONDS=0
	for end in "${ends[@]}"; do exits 1 wait "$end"; done
	for end in "${said[@]}"; do has "$end" ' failed: .*; ETIMEDOUT: '; done
	[[ $SECONDS -le 75 ]] || fail "they took $SECONDS s"
	echo "ok - ${#ends[@]} ends on $device failed within $SECONDS s of their path's death"
}
