#!/bin/sh
# Python's writes, which come in pieces, and cat of a file of commands as an editor saves it.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
need python3
start_daemon
krping "server,$at,persist,background,name=standing"
client=client,$at,count=1
clients_are() { same "$(grep -c ' passed: role=client' "$tmp/log")" "$1"; }

python3 -u -c "print('$client')" >"$mnt/krping"
clients_are 1
python3 -c "
with open('$mnt/krping', 'w') as krping:
    for n in range(250):
        print('$client', file=krping)"
clients_are 251

{
	printf '\357\273\277# A comment, and a blank line.\r\n\r\n'
	for n in $(seq 120); do printf '%s # client %s\r\n' "$client" "$n"; done
} >"$tmp/commands"
cat "$tmp/commands" >"$mnt/krping"
clients_are 371
dd if="$tmp/commands" of="$mnt/krping" bs=4096 2>/dev/null
clients_are 491
ctl standing "stop # for good"
if logged ' failed: '; then fail "a session failed"; fi
