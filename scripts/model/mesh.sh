#!/usr/bin/env bash
# On NICs each port probes each peer, and the ports' state, rate and counters are series. No probe falls back to software.
profiles=mlx5
export MODELNIC_DEVICES=2
# shellcheck source=scripts/model/lib.sh
. "${0%/*}/lib.sh"
metrics_have() { prints_lines "${2:-1}" "$1" cat "$mnt/metrics"; }

printf '%s\n' "$nic" "${nic%.*}.77" >"$tmp/hosts"

# The mesh waits while no port has an address.
for n in 0 1; do ip addr flush dev model$n scope global; done
start_daemon --mesh "$tmp/hosts"
metrics_have '^krpingd_mesh_device_ok 0'
metrics_have '^krpingd_mesh_up{' 0
ip -batch - <<<"addr add $nic/24 dev model0
addr add ${nic%.*}.2/24 dev model1"
await metrics_have '^krpingd_mesh_up{' 2
metrics_have '^krpingd_mesh_device_ok 1'
metrics_have '^krpingd_mesh_up{device="model[01]",peer=".*\.77"} 0' 2
metrics_have '^krpingd_mesh_up{' 2
metrics_have '^krpingd_mesh_port_up{device="model[01]",interface="model[01]"} 1' 2
metrics_have '^krpingd_mesh_port_rate_bytes_per_second{.*} [1-9]' 2
metrics_have '^krpingd_mesh_retransmits_total{' 0
echo 5 >/sys/class/infiniband/model1/ports/1/counters/symbol_error
metrics_have '^krpingd_mesh_port_errors_total{counter="symbol_error",device="model1",.*} 5'
metrics_have 'counter="port_xmit_data"' 0
metrics_have '^krpingd_mesh_ports_without_probe 0'
modelnic down model0
await metrics_have '^krpingd_mesh_port_up{device="model0",.*} 0'
modelnic remove model1
await metrics_have '^krpingd_mesh_port_up{device="model1",.*} 0'
metrics_have '^krpingd_mesh_up{device="model' 2
