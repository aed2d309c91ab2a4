#!/bin/sh
# roce0 runs all three tools in one daemon and between processes, and holds port 4791 only meanwhile.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
if grep -q rdma_rxe /proc/modules 2>/dev/null; then echo "a free UDP port 4791, which rdma_rxe takes" && exit 77; fi
export KRPINGD_DEVICE=roce0
own_adapter >"$tmp/dat.conf"
start_daemon --dat-conf "$tmp/dat.conf"
has "$mnt/devices" '^roce0 transport=RoCE provider=roce .* drops1=malformed:0,stray:0,icrc:0,overflow:0 '
has "$mnt/dat/registry" '^roce0a from=device device=roce0 '

krping "server,$at,persist,background,name=server"
krping "client,$at,count=5,size=10k,validate,name=client"
result_has client "\"device\":\"roce0\",\"local\":\"$ip:.*\"transport\":{\"packets_sent\":[1-9].*\"naks_received\":{\"sequence\":0,\"rnr\":0,"
refused EOPNOTSUPP "crc" "client,$at,crc"
refused EOPNOTSUPP "link-local" "client,addr=fe80::1,port=1"

krpingd run "client,$at,count=5,validate" >"$tmp/said"
has "$tmp/said" '^[0-9]* packets sent, [0-9]* received, [0-9]* retransmitted'
exits 1 krpingd run "client,$at,src=$ip" 2>"$tmp/said"
has "$tmp/said" "EADDRINUSE: UDP port 4791 of $ip is taken.*another krpingd.*rdma_rxe.*src="

kdapltest -T S -D own --background --name dapl
krpingd kdapltest -T T -s "$ip" -i 5 -V client RW client SR server SR >/dev/null
kdapltest -T Q -s "$ip"
ctl dapl wait
dtest -P own -b 5000 --background --name dtest
krpingd dtest -h "$ip" -b 5000 >/dev/null
ctl dtest wait
result_has dtest '"device":"roce0".*"transport":'

ctl server stop
krpingd run "server,$at" >/dev/null &
krping "client,$at,count=1,wait=60"
wait $!
