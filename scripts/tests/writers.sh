#!/bin/sh
# Commands arrive whole and run at once, however they are written.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
start_daemon
echo "server,addr=$ip,port=9001" >"$mnt/krping" &
echo "server,addr=$ip,port=9002" >>"$mnt/krping" &
echo "server,addr=$ip,port=9003" | tee "$mnt/krping" >/dev/null &
printf '%s' "server,addr=$ip,port=9004,verbose" >"$mnt/krping" &
printf ' SERVER, addr=%s ,port=9005,\r\n' "$ip" >"$mnt/krping" &
exec 3>"$mnt/krping"
echo "server,addr=$ip,port=9006" >&3 &
echo "server,addr=$ip,port=9007" >&3 &
exec 3>&-
await stats_are "$(seq 7 | sed 's/$/ listen/')"

for port in $(seq 9001 9007); do
	echo "client,addr=$ip,port=$port,count=1"
done >"$tmp/clients"
cat "$tmp/clients" >"$mnt/krping"
await stats_are ""
same "$(grep -c ' passed: ' "$mnt/kmsg")" 14
