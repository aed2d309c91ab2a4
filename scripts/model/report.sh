#!/usr/bin/env bash
# devices and a result say what was tested, and leave out what was not measured.
profiles=mlx5
export MODELNIC_DEVICES=3 MODELNIC_PORTS=2
# shellcheck source=scripts/model/lib.sh
. "${0%/*}/lib.sh"
krpingd devices --json | jq '.[] | select(.name == "model1")' >"$tmp/device"
holds "$tmp/device" '.firmware == "1.0" and .pcie.width == 16 and (has("numa_node") | not) and [.ports[].state] == ["active", "down"]'
holds "$tmp/device" '.ports[0] | .rate_gbps == 100 and .mtu == 4096 and .interface == "model1" and .gids[3].type == "RoCE v2"'

# Older kernels give 100 Gb/s as the RDMA rate of every faster link, so the rate of the interface counts.
mkdir -p /sys/class/net/model1/device /sys/class/infiniband/model1/device/net/model1
echo 0 >/sys/class/infiniband/model1/device/net/model1/dev_port
ln -s ../drivers/bnxt_en /sys/class/net/model1/device/driver
echo 400000 >/sys/class/net/model1/speed
krpingd devices --json | jq '.[] | select(.name == "model1")' >"$tmp/device"
holds "$tmp/device" '.ports[0].rate_gbps == 400'

# All three are in one subnet, and the route prefers none but the first.
pair "" dev=model2,bw,count=1000
holds "$tmp/client" '.device == "model2" and .gbps > 0 and .host != "" and .version != "" and .port_counters == {} and (has("transport_counters") | not)'
holds "$tmp/client" '.path == {interface: "model2", port: 1, mtu: 4096, rate_gbps: 100, gid: "::ffff:192.0.2.3", gid_type: "RoCE v2"}'

start_daemon
krping "server,addr=$nic,port=1,persist,background"
krping "client,addr=$nic,port=1,interval=1ms,background,name=probe"
await pinging
has "$mnt/metrics" '^krpingd_session_device_info{device="model0",name="probe"} 1'
lacks "$mnt/metrics" '^krpingd_session_retransmitted_total'
echo 7 >/sys/class/infiniband/model0/ports/1/hw_counters/packet_seq_err
ctl probe stop
holds "$mnt/sessions/probe/result" '.port_counters == {packet_seq_err: 7}'
