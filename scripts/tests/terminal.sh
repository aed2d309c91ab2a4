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

# On a terminal, one line counts the absent adapters. A pipe gets no line about them.
for n in 1 2 3; do echo "absent$n u2.0 nonthreadsafe default libdaplofa.so.2 dapl.2.0 \"gone$n 0\" \"\""; done >"$tmp/dat.conf"
export DAT_OVERRIDE="$tmp/dat.conf"
on_terminal() { SHELL=/bin/sh /usr/bin/script -qefc "$*" /dev/null </dev/null; }
same "$(on_terminal krpingd devices | grep absent | cut -d ' ' -f 1-3)" "3 more adapters"
same "$(on_terminal krpingd devices --all | grep -c '^absent')" 3
same "$(krpingd devices --all | grep -c '^absent')" 3
krpingd devices >"$tmp/listed"
lacks "$tmp/listed" absent
