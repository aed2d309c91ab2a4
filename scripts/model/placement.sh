#!/usr/bin/env bash
# A benchmark and its memory keep to the NIC's NUMA node, or to cpu=.
profiles=mlx5
# shellcheck source=scripts/model/lib.sh
. "${0%/*}/lib.sh"
(($(nproc) > 1)) || need "a second CPU"
last=$(sed -n 's/^Cpus_allowed_list:.*[^0-9]//p' /proc/self/status)
first=$(sed -n 's/^Cpus_allowed_list:[^0-9]*\([0-9]*\).*/\1/p' /proc/self/status)
echo 0 >/sys/class/infiniband/model0/device/numa_node
echo "$last" >/sys/class/infiniband/model0/device/local_cpulist
start_daemon
krping "server,addr=$nic,port=1,persist,background"
has_thread_on() { grep -q "^Cpus_allowed_list:.$1$" "/proc/$daemon"/task/*/status; }
has_none_on() { ! has_thread_on "$1"; }

for case in ":$last" "cpu=$first:$first"; do
	krping "client,addr=$nic,port=1,bw,background,name=client,${case%:*}"
	await has_thread_on "${case#*:}"
	ctl client stop
	await has_none_on "${case#*:}"
done
traced "register policy=1 nodes=0x1"

# perftest's flags choose other CPUs.
for case in ":$last" "--pin_cores=$first:$first"; do
	echo "write_bw --run_infinitely --background ${case%:*}" >"$mnt/perftest"
	echo "write_bw --run_infinitely --background --name client ${case%:*} localhost" >"$mnt/perftest"
	await has_thread_on "${case#*:}"
	ctl client stop
	await has_none_on "${case#*:}"
done
