#!/bin/sh
# A bad command or a failed test fails the write, and logs its errno and its cause.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
start_daemon
refused EINVAL "Unrecognized option verbos (did you mean verbose?)" "client,$at,verbos"
refused EINVAL "Invalid size 0" "server,$at,size=0"
refused EINVAL "must be either client or server" ""
refused EINVAL 'Unrecognized option \\x1b\[2J' "$(printf '\033[2J')"
refused E2BIG "shorter than 4096 bytes" "server,$at,$(printf '%5000s' ,)"
refused ECONNREFUSED "is a server listening" "client,$at,wait=0"
refused ETIMEDOUT "no client came" "server,$at,wait=0.01"
refused EADDRNOTAVAIL "203.0.113.1" "server,addr=203.0.113.1,port=9999"
stats_are "" || fail "a failed command left a session"

krping "server,$at,name=first" &
server=$!
await result_shows first '"listening"'
refused EADDRINUSE "$ip:9999" "server,$at"

krping "client,$at" 2>/dev/null &
client=$!
await pinging
kill "$server"
exits 1 wait "$client"
await logged "failed: role=client .*ECONNRESET: ping [0-9]*, before it began: the server was stopped"

krping "server,$at,background"
gives "Bad message" "$mnt/krping" "client,$at,validate,fault=corrupt@7,name=client"
result_has client '"errno":"EBADMSG","error":"data mismatch! ping 7, offset 32 '
