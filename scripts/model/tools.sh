#!/usr/bin/env bash
# Every tool passes within each vendor's limits and habits, and what a vendor lacks is refused before connecting.
profiles="default mlx5 bnxt_re irdma cxgb4"
# shellcheck source=scripts/model/lib.sh
. "${0%/*}/lib.sh"

for options in size=1 size=1M dmamr poll,txdepth=1 rlat rlat,poll wlat wlat,size=5000 bw bw,size=64k bw,duplex bw,op=read bw,op=send \
	bw,qps=4 bw,op=send,qps=2,size=9k bw,warmup=10ms,inline=0; do
	for checked in "" validate; do
		pair "" "count=2000,$options,$checked"
		holds "$tmp/server" '.device == "model0" and .iterations == 2000'
		lacks "$MODELNIC_TRACE" "reset a connection"
	done
done

start_daemon
case $MODELNIC_PROFILE in
mlx5 | irdma) for options in mem_mode=mw server_inv fr; do pair "" "count=300,$options"; done ;;
*) for option in mem_mode=mw server_inv fr; do refused EOPNOTSUPP "cannot do $option: device model0 lacks" "client,addr=$nic,port=1,$option"; done ;;
esac
if [[ $MODELNIC_PROFILE ]]; then # a server only has to send the invalidation
	krping "server,addr=$nic,port=1,server_inv,background,name=inv"
	ctl inv stop
fi

krpingd rping -s -a "$nic" -p 2 -C 10 >/dev/null 2>&1 &
await krpingd rping -c -a "$nic" -p 2 -C 10 -V 2>/dev/null
wait $!

kdapltest -T S -D model0a --background --name server
kdapltest -T T -D model0a -s "$nic" -V -t 2 -w 4 -i 50 client RW 100 3 server RR 100 client SR server SR
for test in "-i 10000 RW 65536" "-i 10000 RR 8" "-m p -p 4 -i 100 RW 100 3"; do kdapltest -T P -D model0a -s "$nic" "$test"; done
kdapltest -T Q -D model0a -s "$nic"
ctl server wait
dtest -P model0a -b 64 -B 10 --background --name server
dtest -P model0a -b 64 -B 10 -h "$nic"
ctl server wait
nothing_is_open

for fault in corrupt:EBADMSG bad_rkey:EPROTO disconnect:ECONNRESET; do
	for test in rlat wlat bw; do
		port=$((port + 1))
		krping "server,addr=$nic,port=$port,background,name=server"
		exits 1 krpingd run "client,addr=$nic,port=$port,$test,validate,count=100,fault=${fault%:*}@50" >"$tmp/out" 2>&1
		has "$tmp/out" " failed: .*; ${fault#*:}: "
		await result_shows server '"state":"failed"'
	done
done

# Here all the Sends, and the goodbye, have come before the server cuts the connection.
krping "server,addr=$nic,port=3,fault=disconnect@5,background,name=server"
exits 1 krpingd run "client,addr=$nic,port=3,bw,op=send,count=100" >/dev/null 2>&1
await result_shows server '"state":"failed"'
