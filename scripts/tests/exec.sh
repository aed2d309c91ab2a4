#!/bin/sh
# krpingd exec runs a script that was written for the module, and leaves nothing behind.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
export TMPDIR="$tmp/temp"
mkdir "$TMPDIR"
nothing_left() { [ -z "$(ls -A "$TMPDIR")" ] && ! grep -q "$TMPDIR" /proc/mounts; }
if ! krpingd exec -- true 2>/dev/null; then need root; fi

exits 42 krpingd exec -- "${0%/*}/old-harness" "$ip" >"$tmp/out" 2>"$tmp/said"
same "$(tail -n 2 "$tmp/out")" "$(printf '3\nrdma_connect successful')"
same "$(cat "$tmp/said")" "rmmod: ERROR: Module rdma_krping is in use"
nothing_left || fail "exec left something behind"
[ ! -e /proc/krpingd ] || fail "the stand-in /proc is visible outside"

same "$(echo in | krpingd exec sh -c 'cat; cat <&3' 3<"$tmp/said" | wc -l)" 2
same "$(krpingd exec -- ls /dev/fd/)" "$(ls /dev/fd/)"
krpingd exec -- krpingd exec --attach /proc/krpingd -- sh -c '
	echo "<6>MARK" >/dev/kmsg; echo bad >/proc/krping; /bin/dmesg -t -l info | tail -n 1; /bin/dmesg -xt -l err+' >"$tmp/out" 2>/dev/null
same "$(cut -c 1-39 "$tmp/out")" "$(printf 'MARK\nkern  :err   : krping: session 1 failed')"
exits 127 krpingd exec -- no-such-program 2>/dev/null
exits 126 krpingd exec -- "$tmp/out" 2>/dev/null
exits 125 krpingd exec --attach "$tmp" -- true 2>"$tmp/said"
has "$tmp/said" "no krpingd of this user serves $tmp"
if command -v busybox >/dev/null; then
	exits 1 krpingd exec -- busybox dmesg 2>"$tmp/said"
	has "$tmp/said" "not permitted"
fi

# However it ends, even in mid-test.
for ending in "143 TERM" "137 KILL"; do
	krpingd exec -- sh -c "echo server,$at,background >/proc/krping; touch $tmp/$$; echo wait >/proc/krpingd/sessions/1/ctl" &
	await test -e "$tmp/$$"
	rm "$tmp/$$"
	kill -s "${ending#* }" $!
	exits "${ending% *}" wait $!
	await nothing_left
done

(await test -s "$tmp/launcher" && kill -s INT "$(cat "$tmp/launcher")") &
exits 130 sh -c "exec krpingd exec -- sh -c \"echo \$\$ >$tmp/launcher; echo server,$at >/proc/krping\""

# With a standing daemon each step can be a command of its own, and a background job outlives its step.
start_daemon
step() { krpingd exec --attach "$mnt" -- sh -c "$1"; }
mkfifo "$tmp/gate"
step "/bin/dmesg -C; (: <$tmp/gate; echo server,$at >/proc/krping) >/dev/null 2>&1 &" | cat
: >"$tmp/gate"
step "echo client,$at,count=1,wait=60 >/proc/krping"
await nothing_left
same "$(step '/bin/dmesg -c' | grep -c ' passed: ')" 2
same "$(step /bin/dmesg)$(cat "$mnt/kmsg")" ""
