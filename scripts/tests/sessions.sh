#!/bin/sh
# Results, names and ctl: a script needs no sleep and no log.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
start_daemon
krping "server,addr=$ip,port=0,background,name=s1"
result_has s1 '"state":"listening"'
port=$(sed 's/.*"local":"[^"]*:\([0-9]*\)".*/\1/' "$mnt/sessions/s1/result")
krping "client,addr=$ip,port=$port,count=100,size=1k,verbose,dev=iwarp0,name=c1"
ctl s1 wait

same "$(readlink "$mnt/sessions/c1")" 2
same "$(cd "$mnt/sessions" && echo *)" "1 2 c1 s1"
result_has c1 '^{"id":2,"name":"c1","tool":"krping",.*"state":"passed","test":"ping","role":"client","device":"iwarp0",'
result_has c1 '"iterations":100,.*"send_bytes":3200,.*"latency_us":{"min":[0-9.]*,"p50":'
result_has s1 '"size":1024,.*"read_bytes":102400,"read_msgs":100}'
same "$(cat "$mnt/results")" "$(cat "$mnt/sessions/1/result" "$mnt/sessions/2/result")"
same "$(wc -l <"$mnt/sessions/c1/log")" 101
has "$mnt/sessions/c1/log" '^krping: session 2 (c1) passed: '

# Live counters, held still by a long pause.
krping "server,$at,background"
krping "client,$at,background,interval=1000,name=live"
await result_shows live '"state":"running".*"iterations":1,.*"latency_us"'
await stats_are "$(printf '1-iwarp0 32 2 32 2 64 1 64 1\n2-iwarp0 32 2 32 2 0 0 0 0')"

# A refused command takes over its name.
refused EINVAL "Unrecognized" "client,$at,bogus,name=c1"
result_has c1 '"id":5,.*"state":"failed".*"errno":"EINVAL","error":"Unrecognized option bogus"'
refused E2BIG "" "name=s1,$(printf '%5000s' ,)"
result_has s1 '"errno":"E2BIG"'
gives "Invalid argument" "$mnt/krping" "server,$at,name=../x"
gives "Invalid argument" "$mnt/sessions/live/ctl" "halt"
gives "Invalid argument" "$mnt/results" "wipe"

# clear keeps what is live, and no ID comes back.
echo clear >"$mnt/results"
same "$(cd "$mnt/sessions" && echo *)" "3 4 live"
refused EINVAL "" "name=next"
same "$(readlink "$mnt/sessions/next")" 8

refused EINVAL "" "server addr=$ip name=next"
same "$(readlink "$mnt/sessions/next")" 9

# A signal to a waiter leaves the session alone.
krping "server,$at,background,name=counted"
timeout 0.3 sh -c "echo wait >$mnt/sessions/live/ctl" && fail "the wait ended"
result_has live '"state":"running"'

# Nor does a waiter that outlives its signal take that for a pass.
$TEST_SH -c "trap : USR1; touch $tmp/trapped; echo wait >$mnt/sessions/counted/ctl" 2>/dev/null &
waiter=$!
await test -e "$tmp/trapped"
await grep -q request_wait_answer "/proc/$waiter/wchan"
kill -s USR1 "$waiter"
await sh -c "! grep -q '^ShdPnd:.*200$' /proc/$waiter/status 2>/dev/null"
ctl counted stop
if wait "$waiter"; then fail "an interrupted wait passed"; fi
