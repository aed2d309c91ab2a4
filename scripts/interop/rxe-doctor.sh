#!/usr/bin/env bash
# The doctor on Soft-RoCE, against a listener on roce0, and from roce0 against rping.
# shellcheck source=scripts/interop/lib.sh
. "${0%/*}/lib.sh"
unset KRPINGD_DEVICE
program=$(command -v krpingd)

# found CAUSE: the guest's memlock and the like may warn.
found() { holds "[.findings[] | select(.severity == \"error\") | .cause] | join(\"+\") == \"${1#none}\""; }
filter_input() {
	nft delete table inet doctor 2>/dev/null || true
	[[ ! $1 ]] || nft -f - <<<"table inet doctor { chain in { type filter hook input priority 0; $1; }; }"
}

krpingd doctor --listen --device roce0 >"$tmp/listener" &
at_exit="kill $!; filter_input ''"
await grep -qs listening "$tmp/listener"
while IFS='|' read -r cause check fault; do
	filter_input "$fault"
	guest "$program doctor --json $LAB_HOST" >"$tmp/report" </dev/null || true
	found "$cause"
	holds "(.checks[0] | test(\"rxe0\")) and $check"
	echo "ok - doctor on rxe0: $cause"
done <<'END'
none|.verdict != "failed"|
mtu_black_hole|.findings[0].largest_packet == 1000 and any(.findings[].text; test("512 bytes of data arrive"))|meta length > 1000 drop
loss|.findings[0].loss_rate > 0.01 and .findings[0].loss_rate < 0.04|udp dport 4791 numgen inc mod 50 == 49 drop
blocked|true|udp dport 4791 drop
END
filter_input ""

# The guest's listener has the kernel's device.
guest "timeout 120 $program doctor --listen & echo \$! >$LAB_DIR/pid; wait" >"$tmp/guest" </dev/null &
await grep -qs listening "$tmp/guest"
krpingd doctor --json --device roce0 "$LAB_GUEST" >"$tmp/report" || true
guest "kill $(<"$LAB_DIR/pid")"
wait $!
found none
holds '.checks[1] | test("rxe0")'
echo "ok - doctor against a listener on rxe0"

for size in 16384 64; do
	port=$((port + 1))
	guest "timeout 120 rping -s -P -a $LAB_GUEST -p $port -S $size >/dev/null 2>&1 & echo \$! >$LAB_DIR/pid; wait" </dev/null &
	await guest "rdma resource show cm_id | grep -q ':$port\b'"
	krpingd doctor --json --device roce0 --port "$port" "$LAB_GUEST" >"$tmp/report" || true
	guest "kill $(<"$LAB_DIR/pid")"
	wait $! || true
	if ((size == 64)); then
		holds '.verdict == "incomplete" and (.findings | length == 1) and (.findings[0].cure | test("rping server needs -S"))'
	else
		found none
	fi
	echo "ok - doctor against rping -s -P -S $size"
done
