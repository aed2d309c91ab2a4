#!/bin/sh
# Each way in which a session ends: its state, what the write gives, and the exit status of run.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
start_daemon
file=$mnt/krping

# ends ERRNO TEXT STATUS COMMAND
ends() {
	gives "$2" "$file" "name=it,$4"
	result_has it "\"state\":\"failed\".*\"errno\":\"$1\""
	gives "$2" "$mnt/sessions/it/ctl" wait
	exits "$3" krpingd run --json "$4" >"$tmp/json" 2>"$tmp/said"
	has "$tmp/json" "\"errno\":\"$1\""
	has "$tmp/said" " failed: .*; $1: "
}
ends EINVAL "Invalid argument" 2 "client"
ends E2BIG "Argument list too long" 2 "$(printf '%4096s' , | tr ' ' ,)"
ends ENODEV "No such device" 1 "server,$at,dev=mlx5_9"
ends EADDRNOTAVAIL "Cannot assign" 1 "server,addr=203.0.113.1"
ends ECONNREFUSED "Connection refused" 1 "client,$at,wait=0"
ends ETIMEDOUT "timed out" 1 "server,$at,wait=0.01"

# A standing server ends as failed if a client did, and as passed if none did.
krping "server,$at,persist,background,size=64,name=standing"
ends EADDRINUSE "in use" 1 "server,$at"
ends ECONNREFUSED "Connection refused" 1 "client,$at,size=65"
ctl standing stop
gives "Protocol error" "$mnt/sessions/standing/ctl" wait
result_has standing '"state":"failed".*"clients":{"passed":0,"failed":2,'
krping "server,$at,persist,background,name=standing"
ctl standing stop
ctl standing wait

# An endless test that is stopped passes. Any other is stopped.
krping "server,$at,background,name=server"
krping "client,$at,name=endless" &
await result_shows endless '"iterations":[1-9]'
ctl endless stop
result_has endless '"state":"passed"'
wait $!
ctl server wait
gives "Operation canceled" "$file" "server,$at,name=lonely" &
await result_shows lonely '"listening"'
ctl lonely stop
wait $!
result_has lonely '"state":"stopped"'

# The same by a signal.
for ending in "0 count=0" "130 count=2000000000"; do
	krping "server,$at,background,name=server"
	krpingd run "client,$at,${ending#* }" >"$tmp/out" 2>&1 &
	await result_shows server '"iterations":[1-9]'
	kill $!
	exits "${ending% *}" wait $!
	has "$tmp/out" '^rtt min/p50/p99/p99.9/max = '
	ctl server wait
done

# A peer that is killed between pings has not finished.
krping "server,$at,background,name=server"
krpingd run "client,$at,interval=1000" &
await result_shows server '"iterations":1'
kill -9 $!
gives "Connection reset" "$mnt/sessions/server/ctl" wait

gives "after transport endpoint shutdown" "$file" "server,$at,name=last" &
await result_shows last '"listening"'
stop_daemon
wait $!
