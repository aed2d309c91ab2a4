#!/bin/sh
# On a terminal, krpingd run shows its progress, and Ctrl-C gives a summary.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
need /usr/bin/script
krpingd run "server,$at" >/dev/null &
server=$!
{
	await grep -qs 'pings of 64 bytes in .*, p50 ' "$tmp/screen"
	printf '\003'
	await grep -q '^rtt ' "$tmp/screen"
} | TERM=xterm SHELL=/bin/sh /usr/bin/script -qefc "exec krpingd run client,$at,wait=60" "$tmp/screen" >/dev/null
has "$tmp/screen" "^--- $ip:9999 ping statistics"
wait "$server"
