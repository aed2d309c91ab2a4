#!/bin/sh
# A server and a client ping until the client is stopped, while cat shows their counters.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
start_daemon
stats_are "" || fail "an idle daemon shows sessions"

echo "server,$at,validate,verbose" >"$mnt/krping" &
server=$!
await stats_are "1 listen"
echo "client,$at,validate,verbose" >"$mnt/krping" &
client=$!
await pinging

cat "$mnt/krping" >"$tmp/stats"
has "$tmp/stats" '^1-iwarp0\( [1-9][0-9]*\)\{8\}$'
has "$tmp/stats" '^2-iwarp0\( [1-9][0-9]*\)\{4\} 0 0 0 0$'
# Whenever they are read, the counters are those of N pings, or of part of one more.
awk '$2 != 16 * $3 || $4 != 16 * $5 || $6 != 64 * $7 || $8 != 64 * $9 { exit 1 }
	NR == 1 && ($3 < 2 * $7 - 1 || $3 > 2 * $7 + 1 || $9 < $7 || $9 > $7 + 1) { exit 1 }' "$tmp/stats" ||
	fail "the counters do not add up: $(cat "$tmp/stats")"
last_line_has '^krping: \(server \)\{0,1\}ping data: rdma-ping-[0-9]*: '

kill "$client"
wait "$server"
await stats_are ""
same "$(grep -c ' passed: ' "$tmp/log")" 2
if logged ' error' || logged ' failed'; then fail "a pass logged a word that scripts grep for"; fi
