#!/bin/sh
# The smoke test and the matrix pass, and fail when they should.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
examples=${0%/*}/../examples
start_daemon
"$examples/smoke" "$mnt" "$ip" >"$tmp/out"
same "$(grep -c ' passed: ' "$tmp/out")" 2
"$examples/smoke" "$mnt" 203.0.113.1 >"$tmp/out" 2>&1 && fail "smoke passed with no server"
has "$tmp/out" EADDRNOTAVAIL

"$examples/matrix" "$mnt" "$ip" >"$tmp/out"
same "$(grep -c '^ok [0-9]* - [^#]*$' "$tmp/out")" 30
same "$(tail -n 1 "$tmp/out")" 1..30
exits 1 env SIZES="1 0" MODES="crc" "$examples/matrix" "$mnt" "$ip" >"$tmp/out"
has "$tmp/out" '^not ok 2 - size=0,crc$'
has "$tmp/out" '^# .*Invalid size 0'
stats_are "" || fail "an example left a session"
