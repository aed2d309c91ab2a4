#!/bin/sh
# A signal that ends the writer ends its test. One that does not leaves it running.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
start_daemon

# signalled SIGNAL...: sends the signals to a shell that is blocked in echo. It runs in the
# foreground, because a background job ignores SIGINT.
signalled() {
	(
		await stats_are "1 listen"
		for signal; do kill -s "$signal" "$(cat "$tmp/writer")"; done
	) &
	$TEST_SH -c "echo \$\$ >$tmp/writer; echo server,$at >$mnt/krping; exit 0"
}

for ending in "130 INT" "143 TERM" "137 KILL" "137 CHLD WINCH KILL"; do
	# shellcheck disable=SC2086
	exits ${ending%% *} signalled ${ending#* }
	last_line_has " stopped: role=server .*signal"
	stats_are "" || fail "the session outlived its writer"
done
same "$(grep -c ' stopped: ' "$mnt/kmsg")" 4

# A writer that outlives the signal is told that its test did not pass, and does not repeat it.
$TEST_SH -c "trap : TERM; echo server,$at,name=outlived >$mnt/krping" 2>/dev/null &
await stats_are "1 listen"
kill $!
exits 1 wait $!
gives "Operation canceled" "$mnt/sessions/outlived/ctl" wait
same "$(grep -c ' stopped: ' "$mnt/kmsg")" 5

if timeout 1 sh -c "echo server,$at >$mnt/krping"; then fail "timeout did not fire"; fi
stats_are "" || fail "the session outlived timeout"

# The writer's own background job ends while it is blocked, which sends it SIGCHLD.
mkfifo "$tmp/gate"
$TEST_SH -c "cat $tmp/gate & echo server,$at >$mnt/krping" &
writer=$!
await stats_are "1 listen"
: >"$tmp/gate"
await grep -q '^ShdPnd:.*10000$' "/proc/$writer/status"
before=$(grep -c ' stopped: ' "$mnt/kmsg")
krping "client,$at,count=2000"
wait "$writer"
same "$(grep -c ' stopped: ' "$mnt/kmsg")" "$before"
same "$(grep -c ' passed: ' "$mnt/kmsg")" 2
