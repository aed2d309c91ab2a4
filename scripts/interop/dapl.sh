# shellcheck shell=bash
# Debian's dapltest and dtest against krpingd, in both roles. Those that source this have a daemon,
# and set $ours to its address. CI runs the lines marked * on every device, and those marked + on the
# software ones too. INTEROP_ALL=1 runs them all.
# shellcheck disable=SC2154

L='client SR 256 server RW 4096 server SR 256 client SR 256 server RW 4096 server SR 256 client SR 4096 server SR 256'
M='client RW 4096 1 server RW 2048 4 server RR 1024 1 client RR 2048 1 client SR 1024 3 -f server SR 256 3 -f'
S='client SR 8192 3 server SR 8192 3'
dapltest_lines="\
+ T -i 100 -t 1 -w 1 client SR 256 server SR 256
- T -i 10 client SR 256 server RW 4096 server SR 256
- T -i 10 client SR 256 server RR 4096 server SR 256
- T -i 10 $L
- T -i 5 -w 8 $L
- T -i 2 -t 4 -w 8 $L
- T -i 1 client SR 4096 server SR 4096
* T -P -i 10 $M
- T -P -w 4 -i 5 $M
- T -P -t 2 -w 4 -i 3 $M
- T -P -t 4 -w 4 -i 2 $M
- T -P -i 5 client RW 32768 4 server RW 32768 4 server RR 32768 1 client RR 32768 1 client SR 16384 4 -f server SR 16384 4 -f
- T -i 5 -t 4 $S
- T -i 5 -t 6 $S
- T -i 3 -t 4 -w 4 $S
* P -i 20 -m b RW 4096 2
+ P -i 20 RR 32768 1
- P -i 20 RW 32768 4
- P -i 20 -p 16 -m b RW 65536 2
- P -i 20 -p 1 -m b RW 4 1
- P -i 20 -p 1 -m p RW 4 1
+ T -V -t 2 -w 4 -i 3 client RW 4096 1 server RW 2048 4 client SR 1024 4 server SR 4096 2 client SR 1024 3 -f server SR 2048 1 -f
* T -V -i 2 client RW 1048576 server RR 1048576 client SR 1048576 server SR
+ T -i 2 -r client SR server SR
- T -i 1 -R BE client SR server SR"

dtest_lines="\
- -b 64
* -b 65536 -B 10
- -b 64 -B 4 -v -t
+ -b 64 -B 20 -w
- -b 64 -B 20 -u
- -b 64 -B 20 -p
- -b 64 -B 20 -c
- -b 64 -B 10 -d 1
- -W -B 10
- -W -b 8 -B 3
* -D -b 256 -B 10
+ -W -a -b 16 -B 5
- -W -i 8 -b 16 -B 3"

# A real dtest client opens the adapter that its server names.
for name in lab iwarp0a roce0a siw0a rxe0a; do
	echo "$name u2.0 nonthreadsafe default libdaplofa.so.2 dapl.2.0 \"eth0 0\" \"\""
done >"$LAB_DIR/real.conf"

# real_dapl COMMAND...: its status proves nothing, so only its output counts.
real_dapl() { "$in_guest" "DAT_OVERRIDE=$LAB_DIR/real.conf timeout 120 stdbuf -oL $* 2>&1" </dev/null || echo "status $?"; }

# real_passed FILE PATTERN
real_passed() {
	has "$1" "$2"
	if grep -E 'Error|ERR|Warning|FAIL|\<bad\>|[Mm]ismatch' "$1"; then fail "the real tool complained"; fi
}

real_threads() { "$in_guest" "cat /proc/[0-9]*/task/*/comm 2>/dev/null | grep -cx dapltest" </dev/null; }
has_real_threads() { (($(real_threads) <= $1)); }

# we_passed NAME DEVICE
we_passed() {
	ctl "$1" wait
	result_has "$1" "\"device\":\"$2\""
	nothing_is_open
}

# dapltest_both_ways DEVICE PORT_FLAG TYPE ARG...
dapltest_both_ways() {
	local device=$1 flag=$2 type=$3 banner=Stats done='Test Finished for this client'
	shift 3
	[[ $type == T ]] || banner=Statistics done='Finished performance test.  Exiting'

	real_dapl dapltest -T S -D lab "$flag" >"$tmp/real" &
	await grep -q 'Service Point Ready' "$tmp/real"
	local idle
	idle=$(real_threads)
	echo "-T $type -s $LAB_GUEST $flag $* --name client" >"$mnt/kdapltest"
	we_passed client "$device"
	has "$mnt/sessions/client/log" "$banner"
	await grep -q "$done" "$tmp/real"
	await has_real_threads "$idle" # a quit crashes it while a test's thread is cleaning up
	echo "-T Q -s $LAB_GUEST $flag" >"$mnt/kdapltest"
	wait $!
	real_passed "$tmp/real" "$done"
	has "$tmp/real" 'DT_cs_Server (lab):  Exiting\|^status 139$' # and even so it now and then crashes on its way out

	echo "-T S $flag --background --name server" >"$mnt/kdapltest"
	real_dapl dapltest -T "$type" -s "$ours" -D lab "$flag" "$@" >"$tmp/real"
	real_passed "$tmp/real" "$banner"
	real_dapl dapltest -T Q -s "$ours" -D lab "$flag" >"$tmp/real"
	real_passed "$tmp/real" 'Quit_Cmd.server_name'
	we_passed server "$device"
	result_has server '"clients":{"passed":2,"failed":0,'
	echo "ok - dapltest and $device, both ways: -T $type $flag $*"
}

# dtest_both_ways DEVICE ARG...
dtest_both_ways() {
	local device=$1
	shift
	real_dapl dtest -P lab "$@" >"$tmp/real" &
	echo "-h $LAB_GUEST $* --wait 60 --name client" >"$mnt/dtest"
	we_passed client "$device"
	wait $!
	real_passed "$tmp/real" 'DAPL Test Complete. PASSED'

	echo "$* --background --name server" >"$mnt/dtest"
	real_dapl dtest -h "$ours" "$@" >"$tmp/real"
	real_passed "$tmp/real" 'DAPL Test Complete. PASSED'
	we_passed server "$device"
	echo "ok - dtest and $device, both ways: $*"
}

# chosen DEVICE LINES
chosen() {
	local marks='*'
	[[ $1 != iwarp0 && $1 != roce0 ]] || marks='*+'
	[[ -z ${INTEROP_ALL:-} ]] || marks='*+-'
	sed -n "s/^[$marks] //p" <<<"$2"
}

# against_real_dapl DEVICE
against_real_dapl() {
	local words
	port=$((20000 + $$ % 10 * 100))
	while read -r -a words; do
		port=$((port + 300)) # siw keeps a port for a while
		dapltest_both_ways "$1" "-n$port" "${words[@]}"
	done < <(chosen "$1" "$dapltest_lines")
	if [[ ${INTEROP_ALL:-} ]]; then
		dapltest_both_ways "$1" -n45278 T -i 1 client SR server SR
		dapltest_both_ways "$1" "" T -i 1 client SR server SR
	fi
	while read -r -a words; do dtest_both_ways "$1" "${words[@]}"; done < <(chosen "$1" "$dtest_lines")
}
