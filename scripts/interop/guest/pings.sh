#!/usr/bin/env bash
# Echoes into a mount pass against real rping and against themselves, and leak no verbs object.
# shellcheck source=scripts/interop/guest/lib.sh
. "${0%/*}/lib.sh"
start_daemon
has "$mnt/devices" "^$device transport=\(iWARP\|RoCE\) provider=ibverbs port1=active addrs1=$LAB_GUEST,2001:db8::2[, ]"

for size in 64 65535; do
	client_against_rping "$LAB_GUEST" "$size" 5
	server_against_rping "$LAB_GUEST" "$size" 5
done
client_against_rping 2001:db8::2 64 5
server_against_rping 2001:db8::2 64 5
last_line_has " device=$device "

for options in size=1 size=1M dmamr poll,txdepth=1 "tos=0x68,src=$LAB_GUEST,dev=$device"; do pair_at "$LAB_GUEST" "$options"; done
result_has client "\"device\":\"$device\".*\"mem_mode\":\"mr\""
if [[ $device == rxe0 ]]; then
	pair_at "$LAB_GUEST" mem_mode=mw,count=200
	pair_at "$LAB_GUEST" server_inv,count=200
	result_has client '"mem_mode":"mw"'
	client_against_rping "$LAB_GUEST" 64 5 mem_mode=mw
	echo "ok - mem_mode=mw and server_inv pass on $device"
fi

for test in rlat wlat bw bw,duplex; do
	for options in count=300 "dmamr,poll,size=100k,txdepth=2"; do pair_at "$LAB_GUEST" "$test,$options"; done
	[[ $device != rxe0 ]] || pair_at "$LAB_GUEST" "$test,mem_mode=mw"
done
if [[ $device == rxe0 ]]; then
	pair_at "$LAB_GUEST" fr,count=300
else
	refused EOPNOTSUPP "cannot do fr: device siw0 lacks" "client,addr=$LAB_GUEST,port=1,fr"
fi
echo "ok - the benchmarks pass on $device"

# A wildcard takes clients on the kernel's devices, and a conflict is explained to both ends.
krping "server,addr=0.0.0.0,port=0,size=64,persist,background,name=standing"
chosen=$(sed 's/.*"local":"[^"]*:\([0-9]*\)".*/\1/' "$mnt/sessions/standing/result")
krping "client,addr=$LAB_GUEST,port=$chosen,count=1"
gives "refused" "$mnt/krping" "client,addr=$LAB_GUEST,port=$chosen,size=65,name=client"
result_has client "client's size is 65 and the server's is 64"
ctl standing stop
result_has standing '"clients":{"passed":1,"failed":1,'

objects() { rdma resource show "$device"; }
objects_are() { [[ $(objects) == "$1" ]]; }
before=$(objects)
echo clear >"$mnt/results"
sessions=100
if [[ ${INTEROP_ALL:-} ]]; then sessions=1000; fi
for ((n = 0; n < sessions; n += 2)); do pair_at "$LAB_GUEST" count=1; done
same "$(grep -c '"state":"passed"' "$mnt/results")" "$sessions"
await objects_are "$before"
echo "ok - $sessions sessions leave $(objects)"
