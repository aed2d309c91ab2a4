# shellcheck shell=bash
# Debian's perftest against krpingd, in both roles. CI runs the lines marked * on every device, and those marked +
# on the software ones too. INTEROP_ALL=1 runs them all.
# shellcheck disable=SC2034,SC2154

# The guest is slow, so the counts are small.
by_hand_lines="\
* write_bw -n 20 -q 4
+ read_bw -n 20 -b
* send_bw -n 20 -e
* atomic_bw -n 20
+ write_lat -n 20
+ read_lat -n 20 -e
* send_lat -n 20 -c UD
+ atomic_lat -n 20 -A CMP_AND_SWAP
+ send_bw -n 20 -c UD -R
+ send_lat -n 20 -z
* send_bw -n 20 -q 2 --use-srq --mr_per_qp
- write_bw -n 20
- read_bw -n 20
- send_bw -n 20
- read_lat -n 20
- send_lat -n 20
- atomic_lat -n 20
- send_bw -n 20 -c UD
- send_bw -n 5 -c UD -a
- send_bw -n 20 -c UD -b -q 2
- send_lat -n 5 -c UD -a
- send_lat -n 20 -c UD -R
- send_lat -n 20 -e
- read_bw -n 20 -e -q 4
- atomic_bw -n 20 -b -q 4 -e
- atomic_lat -n 20 -e
- write_bw -n 20 -b -q 4 --report_gbits --report-both
- send_bw -n 20 -b -q 4
- write_bw -n 5 -a
- read_bw -n 5 -a -b
- send_bw -n 5 -a
- write_lat -n 5 -a
- read_lat -n 5 -a
- send_lat -n 5 -a
- write_bw -D 2 -s 4K
- read_bw -D 2 -s 4K -b
- send_bw -D 2 -s 4K
- atomic_bw -D 2 --cpu_util
- write_lat -D 2
- read_lat -D 2
- send_lat -D 2
- atomic_lat -D 2
- write_bw -n 20 -l 4 -m 512 --perform_warm_up
- write_bw -n 20 --reversed
- read_lat -n 20 -H
- write_bw -n 20 -R -q 2 -T 41
- atomic_bw -n 20 -R
- write_lat -n 20 -R
- read_bw -n 20 -z -q 2
- write_bw -n 20 --output=bandwidth"

iwarp_lines="\
* write_bw -R -n 20 -q 4
+ read_bw -R -n 20 -b
* send_bw -R -n 40 -r 12 -s 4K
+ write_lat -R -n 20
* read_lat -R -n 20 -e
+ send_lat -R -n 20
- send_bw -R -n 40 -r 12 -s 4K --use-srq
- write_bw -R -n 20 -b
- read_bw -R -n 20 -q 4 -e
- send_bw -R -n 40 -r 12 -s 4K -b -q 4
- send_bw -R -n 600 -s 1K -e
- send_lat -R -n 20 -e
- write_bw -R -n 5 -a
- read_bw -R -n 5 -a
- send_bw -R -n 5 -a
- write_lat -R -n 5 -a
- read_lat -R -n 5 -a
- send_lat -R -n 5 -a
- write_bw -R -D 2 -s 4K
- read_bw -R -D 2 -s 4K
- send_bw -R -D 2 -s 4K
- write_lat -R -D 2
- read_lat -R -D 2
- send_lat -R -D 2"

# shape FILE prints a report with no figure in it, nor the rule that perftest adds for a device that it does not know.
# In an emulated guest its clock may give no figure at all.
shape() {
	uniq "$1" | sed '1{/^---/d}' |
		sed -E 's/\<inf\>|-?\<nan\>/0/g; s/(Device +: ).*/\1/; s/(Using ).*_comp/\1/; s/0x[0-9a-f]+|[0-9]+(\.[0-9]+)?/N/g; /^ N /s/[ \t]+/ /g; /^ N /s/ $//'
}

# perftest_both_ways DEVICE ADDR RUNNER TEST FLAG...: RUNNER runs a command where the device is.
perftest_both_ways() {
	local device=$1 ours=$2 run=$3 test=$4 end
	shift 4
	local program real="timeout ${patience:-120} ib_$test -F $* 2>$LAB_DIR/said"
	program="$(command -v krpingd) perftest $test -d $device $* --wait 60"

	port=$((port + 1))
	guest "$real -p $port" >"$tmp/real.server" </dev/null &
	"$run" "$program -p $port $LAB_GUEST" >"$tmp/our.client" 2>&1 </dev/null || fail "$(cat "$tmp"/{our.client,real.server} "$LAB_DIR/said")"
	wait $! || fail "the real server failed: $(cat "$tmp/real.server" "$LAB_DIR/said")"

	port=$((port + 1))
	: >"$tmp/our.server"
	"$run" "$program -p $port" >"$tmp/our.server" 2>&1 </dev/null &
	await "$run" "{ ss -Hltn; ss -Hlun | sed 's/:4791/:$port/'; rdma resource show cm_id; } 2>/dev/null | grep -q ':$port\b'" </dev/null
	guest "$real -p $port $ours" >"$tmp/real.client" </dev/null || fail "the real client failed: $(cat "$tmp"/{real.client,our.server} "$LAB_DIR/said")"
	wait $! || fail "$(cat "$tmp"/{our.server,real.client})"

	for end in client server; do diff <(shape "$tmp/real.$end") <(shape "$tmp/our.$end") || fail "the $end's report of $test $* has another shape"; done
	echo "ok - ib_$test and $device, both ways: $*"
}

here() { bash -c "$1"; }

# against_real_perftest DEVICE LINES
against_real_perftest() {
	local words marks='*' place=("$LAB_GUEST" guest)
	[[ $1 != iwarp0 && $1 != roce0 ]] || marks='*+' place=("$LAB_HOST" here)
	[[ -z ${INTEROP_ALL:-} ]] || marks='*+-'
	while read -r -a words; do perftest_both_ways "$1" "${place[@]}" "${words[@]}"; done < <(sed -n "s/^[$marks] //p" <<<"$2")
}
