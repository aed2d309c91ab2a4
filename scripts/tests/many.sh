#!/bin/sh
# A background server is ready at once, and a standing one takes many clients together.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
start_daemon
for _ in $(seq 1000); do
	echo "server,$at,background,name=server" >"$mnt/krping"
	echo "client,$at,count=1,wait=0" >"$mnt/krping"
done
ctl server wait
await stats_are ""
same "$(grep -c '"state":"passed"' "$mnt/results")" 2000
echo clear >"$mnt/results"

krping "server,$at,persist,background,name=standing"
mkfifo "$tmp/gate"
clients=
for _ in $(seq 128); do
	(: <"$tmp/gate" && krping "client,$at,count=1,validate,wait=0") &
	clients="$clients $!"
done
exec 3>"$tmp/gate"
for client in $clients; do wait "$client"; done
ctl standing stop
result_has standing '"state":"passed".*"clients":{"passed":128,"failed":0,"stopped":0}'
same "$(grep -c '"state":"passed","test":"ping","role":"client"' "$mnt/results")" 128
same "$(grep -c '"parent":2001,.*"state":"passed"' "$mnt/results")" 128
