#!/bin/sh
# run --attach gives run's output and status for a session of the daemon's, and status shows that session.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
masked() { sed 's/[0-9][0-9.]*/N/g; s/  */ /g' "$1"; }

# alike STATUS ARG...: with and without --attach.
alike() {
	alike_status=$1
	shift
	exits "$alike_status" krpingd run "$@" >"$tmp/out" 2>"$tmp/err"
	exits "$alike_status" krpingd run --attach "$mnt" "$@" >"$tmp/attached.out" 2>"$tmp/attached.err"
	for stream in out err; do same "$(masked "$tmp/attached.$stream")" "$(masked "$tmp/$stream")"; done
}
is_running() { krpingd status --mount "$mnt" | grep -q " $1 .* running "; }

exits 1 krpingd run --attach "$tmp" "client,$at" 2>"$tmp/err"
has "$tmp/err" "no tree is mounted at $tmp"
exits 1 krpingd status --mount "$tmp" 2>/dev/null
start_daemon
krpingd run --attach "$mnt" "server,$at,persist,background,name=standing"
alike 0 "client,$at,count=10,validate,persist"
alike 0 --sweep "client,$at,rlat,size=4,count=10"
alike 1 "client,addr=$ip,port=1,wait=0"
find "$mnt" >"$tmp/found" # which enters the folders that have no list, too
alike 2 "client,$at,colour=red"
exits 2 krpingd run --attach "$mnt" --max-memory 1M "client,$at" 2>/dev/null
krpingd run --attach "$mnt" --json "client,$at,count=3,name=mine" >"$tmp/out" 2>/dev/null
same "$(cat "$tmp/out")" "$(cat "$mnt/sessions/mine/result")"
same "$(krpingd run --attach "$mnt" "client,$at,count=6000,verbose" | grep -c 'ping data')" 6000

# A signal stops the session, and so does the command's death.
for signal in TERM KILL; do
	krpingd run --attach "$mnt" "client,$at,interval=0.01,name=$signal" >"$tmp/out" &
	await is_running $signal
	await result_shows $signal '"iterations":[1-9]'
	kill -s $signal $!
	if [ $signal = TERM ]; then
		exits 0 wait $!
		has "$tmp/out" "ping statistics"
	else
		exits 137 wait $! 2>/dev/null
	fi
	await result_shows $signal '"state":"passed"'
done
krpingd status --mount "$mnt" >"$tmp/out"
has "$tmp/out" "^ID  *NAME"
has "$tmp/out" " standing  *krping  *server  *listening, .* $ip:9999 "

krpingd status --mount "$mnt" --json >"$tmp/out"
has "$tmp/out" "^{\"pid\":$daemon,\"sessions\":\[{.*\"name\":\"standing\".*}]}$"

krpingd run --attach "$mnt" "server,addr=$ip,port=9998,name=last" >/dev/null 2>"$tmp/err" &
await result_shows last listening
stop_daemon
if wait $!; then fail "a server passed with no client"; fi
