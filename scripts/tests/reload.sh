#!/bin/sh
# A reload starts the new lines of the start file, stops those that are gone, and leaves the rest running.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
id_of() { readlink "$mnt/sessions/$1"; }
export KRPINGD_MOUNT="$mnt"
reload() { eval "$(sed -n 's/^ExecReload=+//p' "${0%/*}/../package/krpingd.service")"; }

printf '%s\n' "server,$at,persist,name=kept" "server,addr=$ip,port=9998,persist,name=changed" "client,$at,interval=0.1,retry,name=gone" >"$tmp/start"
start_daemon --start "$tmp/start"
await result_shows gone '"iterations":[1-9]'
kept=$(id_of kept) changed=$(id_of changed)

printf '%s\r\n' "# new" " server,$at,persist,name=kept  # as it was" "server,addr=$ip,port=9998,persist,size=4k,name=changed" \
	"client,$at,bw,size=64k,interval=0.05,retry,name=bursts" "client,addr=$ip,port=1,wait=0,name=dead" >"$tmp/start"
reload
same "$(id_of kept)" "$kept"
result_has kept listening
[ "$(id_of changed)" != "$changed" ] || fail "the changed line was not started anew"
result_has changed listening
result_has gone '"state":"passed"'
has "$mnt/start" "^$kept listening server,$at,persist,name=kept$"
await result_shows kept '"passed":[3-9]\|"passed":[1-9][0-9]'
has "$mnt/metrics" '^krpingd_session_up{name="bursts"} 1'
await grep -q '^krpingd_session_up{name="dead"} 0' "$mnt/metrics"
await result_shows dead failed
has "$mnt/metrics" '^krpingd_session_up{name="dead"} 0'

echo "client,colour=red" >"$tmp/start"
if reload 2>/dev/null; then fail "a bad line was taken"; fi
has "$mnt/kmsg" "the reload failed: .*start:1: .*colour"
rm "$tmp/start"
if reload 2>/dev/null; then fail "a missing file was taken"; fi
result_has kept listening
ctl bursts stop
result_has bursts '"state":"passed".*"gbps":[0-9]'
