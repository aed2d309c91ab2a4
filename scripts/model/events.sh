#!/usr/bin/env bash
# A standing server outlives a failover and a reset, and a probe never turns to software.
profiles=mlx5
export MODELNIC_DEVICES=2
# shellcheck source=scripts/model/lib.sh
. "${0%/*}/lib.sh"
start_daemon
krping "server,addr=$nic,port=1,persist,background,name=standing"
answers() { (krping "client,addr=$nic,port=1,count=1,wait=0") 2>/dev/null; }
probe_is() { grep -qx "krpingd_session_up{name=\"probe\"} $1" "$mnt/metrics"; }
krping "client,addr=$nic,port=1,interval=10ms,retry,background,name=probe"
await probe_is 1

modelnic remove model0
await probe_is 0
krping "server,addr=$nic,port=1,dev=iwarp0,persist,background,name=software"
failures() { sed -n 's/^krpingd_session_failures_total{name="probe"} //p' "$mnt/metrics"; }
has_failed() { (($(failures) >= $1)); }
await has_failed $(($(failures) + 2))
result_has software '"clients":{"passed":0,"failed":0'
modelnic add model0
await probe_is 1
result_has probe '"device":"model0"'
ctl probe stop 2>/dev/null || true

modelnic down model0
refused EHOSTUNREACH "port 1 of model0 is down" "client,addr=$nic,port=1,count=1"
modelnic up model0
await answers

# A bond moves its address to another device.
ip addr del "$nic/24" dev model0
ip addr add "$nic/24" dev model1
modelnic failover model0
await answers
last_line_has " device=model1 "
