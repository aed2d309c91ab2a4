#!/bin/sh
# The daemon ends cleanly, starts over its own stale mount, and refuses a bad mount point.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
start_daemon
exits 1 krpingd --mount "$mnt" --detach 2>"$tmp/said"
has "$tmp/said" "^krpingd: $mnt is served already"

# SIGTERM fails the blocked writes, even those that would pass if their user stopped them.
krping "server,$at" 2>/dev/null &
server=$!
krping "client,$at,wait=60" 2>/dev/null &
client=$!
await pinging
exec 3<"$mnt/kmsg"
stop_daemon
exec 3<&-
exits 1 wait "$server"
exits 1 wait "$client"
same "$(grep -c ' stopped: .*the daemon is ending' "$tmp/log")" 2
[ ! -e "$mnt" ] || fail "the mount point is still there"

start_daemon
krping "server,$at" 2>/dev/null &
server=$!
await stats_are "1 listen"
kill -9 "$daemon"
exits 137 stop_daemon
exits 1 wait "$server"

krpingd --mount "$mnt" --detach --log-file "$tmp/log" >"$tmp/said"
has "$tmp/said" "^krpingd: serving $mnt as process [0-9]*$"
same "$(grep -c " $mnt " /proc/mounts)" 1
krping "server,$at" &
krping "client,$at,count=1,wait=60"
wait $!
unmount "$mnt"
await logged "ended: the tree was unmounted"
[ ! -e "$mnt" ] || fail "the mount point outlived the restart"

mkdir "$mnt"
krping "server,$at"
exits 1 krpingd --mount "$mnt" 2>"$tmp/said"
has "$tmp/said" "is not empty"
