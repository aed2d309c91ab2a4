#!/bin/sh
# The DAT registry: where its dat.conf comes from, a bad line, and changes through its file.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
entry() { printf '%s\tk1.2 threadsafe default none.so dapl.1.2 "%s" "" # a comment\r\n' "$1" "$2"; }
entry from-variable "lo 0" >"$tmp/variable.conf"
{
	entry absent "mlx9_9 1"
	echo 'broken u2.0 maybe default none.so dapl.2.0 "lo 0" ""'
	own_adapter
} >"$tmp/flag.conf"
export DAT_OVERRIDE="$tmp/variable.conf"
krpingd devices | grep -q "^from-variable from=$tmp/variable.conf:1 device=iwarp0 port=1 state=active addrs=127.0.0.1"
exits 1 krpingd devices --dat-conf "$tmp/missing"

start_daemon --dat-conf "$tmp/flag.conf"
registry=$mnt/dat/registry
has "$mnt/kmsg" "skipped $tmp/flag.conf:2: field 3 (thread_safety): \"maybe\""
same "$(grep -v 'from=device' "$registry")" "absent from=$tmp/flag.conf:1 absent: there is no device or interface mlx9_9
own from=$tmp/flag.conf:3 device=iwarp0 port=1 state=active addrs=$ip"
has "$registry" "^iwarp0a from=device device=iwarp0 port=1 state=active addrs=0.0.0.0,::$"
gives "No such device" "$mnt/kdapltest" "-T S -D absent"

echo "add $(entry extra "$ip 0")" >"$registry"
gives "exists" "$registry" "add $(entry extra "lo 0")"
gives "Invalid argument" "$registry" "add extra2 u2.0"
gives "Invalid argument" "$registry" "delete extra"
kdapltest -T S -D extra --background --name server
gives "busy" "$registry" "remove extra"
ctl server stop
result_has server '"state":"passed"'
echo "remove extra" >"$registry"
gives "No such device" "$registry" "remove extra"
