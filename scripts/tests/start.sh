#!/bin/sh
# --start has its servers listening when the daemon is ready, and a bad file starts nothing.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
own_adapter >"$tmp/dat.conf"
printf '\357\273\277# a comment\r\n\r\n%s\r\n%s\r\n%s' "client,addr=$ip,port=9998,retry,name=probe" \
	"  krping server,$at,persist,name=standing # another" "kdapltest -T S -D own --name dapl" >"$tmp/start"
krpingd --mount "$mnt" --dat-conf "$tmp/dat.conf" --start "$tmp/start" --detach >"$tmp/said"
at_exit="unmount $mnt && await test ! -e $mnt"
krping "client,$at,count=1,wait=0"
kdapltest -T Q -s "$ip" --wait 0
result_has probe '"state":"connecting"'

# start_fails PATTERN
start_fails() {
	exits 1 krpingd --mount "$tmp/second" --start "$tmp/start" 2>"$tmp/said"
	has "$tmp/said" "^krpingd: $1"
	test ! -e "$tmp/second"
}
echo "server,$at" >"$tmp/start"
start_fails "$tmp/start:1: cannot listen"
printf '%s\n' "server,addr=$ip,port=1234" "client,$at,verbos" "dtest -Z" >"$tmp/start"
start_fails "$tmp/start:2: Unrecognized option verbos.*; $tmp/start:3: unknown option -Z"
rm "$tmp/start"
start_fails "cannot use --start"

# One signal ends the wait for a file that never ends.
mkfifo "$tmp/fifo"
for flag in --start --dat-conf; do
	krpingd --mount "$tmp/second" "$flag" "$tmp/fifo" &
	exec 3>"$tmp/fifo"
	kill $!
	exits 143 wait $!
	exec 3>&-
done
