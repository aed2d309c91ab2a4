#!/bin/sh
# Past each limit comes a refusal that names its flag, and the daemon goes on.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
exits 2 krpingd --mount "$mnt" --max-memory 0 2>"$tmp/said"
has "$tmp/said" "max-memory.*from 1 up"
start_daemon --max-sessions 3 --max-memory 1M --max-history 4 --max-log 4k --max-session-log 1k

krping "server,$at,persist,background,name=standing"
refused EAGAIN "limit of 1048576 for buffers.*--max-memory" "client,$at,size=1M"
echo "-T L -m 20000 limit_ep --name eps" >"$mnt/kdapltest"
has "$mnt/sessions/eps/log" 'EPs created: [0-9]\{1,3\}$'
gives "refused" "$mnt/krping" "client,$at,size=400k,name=client"
result_has client "rejected.*--max-memory"
krping "client,$at,size=200k,count=100,verbose,name=client"
[ "$(wc -c <"$mnt/sessions/client/log")" -lt 1200 ] || fail "the session's log is over its limit"
[ "$(wc -c <"$mnt/kmsg")" -lt 4300 ] || fail "kmsg is over its limit"
has "$mnt/kmsg" "dropped"

await stats_are "1 listen"
krping "server,addr=$ip,port=9998,background,name=second"
gives "refused" "$mnt/krping" "client,$at,name=client"
result_has client "rejected.*limit of 3 live sessions"
krping "server,addr=$ip,port=9997,background"
refused EAGAIN "limit of 3 live sessions (--max-sessions" "client,$at"
same "$(wc -l <"$mnt/results")" 7
ctl second stop
krping "server,addr=$ip,port=9998,background"
