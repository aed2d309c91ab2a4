#!/usr/bin/env bash
# The doctor's checks of a host, each against a fault in the model NIC's sysfs, and a link through each kind of NIC.
profiles="default mlx5 irdma cxgb4"
# shellcheck source=scripts/model/lib.sh
. "${0%/*}/lib.sh"

# diagnoses CAUSES [PATTERN]: the doctor, with $flags, must give exactly these causes. The first finding must match the pattern.
diagnoses() {
	local status=0
	${under:-} krpingd doctor --json "${flags[@]}" >"$tmp/report" || status=$?
	holds "([.findings[].cause] | join(\"+\")) == \"${1#none}\" and (.findings[0].text // \"\" | test(\"${2:-}\"))"
	report_agrees_with "$status"
}

krpingd doctor --listen >"$tmp/listener" &
at_exit="kill $!"
await grep -qs listening "$tmp/listener"
flags=("$nic")
diagnoses none
holds "$tmp/report" '.checks | any(test("device model0")) and any(test("validated pings"))'
[[ $MODELNIC_PROFILE == mlx5 ]] || exit 0

sys=/sys/class/infiniband/model0
with $sys/device/current_link_width 8 diagnoses pcie_degraded
flags=()
diagnoses none
with $sys/device/current_link_width 8 diagnoses pcie_degraded "16 GT/s x8, which carries 126 Gb/s"
with $sys/device/current_link_speed "2.5 GT/s PCIe" diagnoses pcie_degraded "can do 16 GT/s x16"
with $sys/ports/1/counters/symbol_error 1234 diagnoses link_errors "symbol_error 1234"
with $sys/ports/1/counters/link_downed 1 diagnoses none
with $sys/ports/1/gid_attrs/types/3 "IB/RoCE v1" diagnoses gid_mismatch "no RoCE v2 GID for its address $nic"

# A bridge may be faster than the NIC, and must not be slower.
bridge=/sys/class/pci/0000:2f:00.0
mkdir $bridge
mv /sys/class/pci/0000:30:00.0 $bridge
ln -sfn $bridge/0000:30:00.0 $sys/device
cp $sys/device/*link* $bridge
with $bridge/max_link_speed "32.0 GT/s PCIe" diagnoses none
with $bridge/current_link_width 4 diagnoses pcie_degraded "bridge 0000:2f:00.0"

echo 1000-1003 >$sys/device/local_cpulist
with $sys/device/numa_node 1 diagnoses far_numa "CPUs 1000-1003"
echo 0-1003 >$sys/device/local_cpulist
with $sys/device/numa_node 1 diagnoses none
under="prlimit --memlock=65536 setpriv --bounding-set -ipc_lock" diagnoses memlock "only 64 KiB"

ip link add other up type veth
ip addr add "${nic%.*}.99/24" dev other
diagnoses same_subnet "model0 and other"
ip link del other

modelnic down model0
diagnoses port_down
exits 1 krpingd doctor >/dev/null
flags=(--device roce0)
diagnoses none
flags=()
modelnic up model0
ip addr flush dev model0
diagnoses no_address
modelnic hide model0
diagnoses no_driver "cannot open model0"
flags=(--device model0)
diagnoses no_driver
flags=()

modelnic remove model0
diagnoses software_only
exits 1 krpingd doctor >/dev/null
mkdir -p /sys/class/net/model0/device
ln -s ../../../drivers/mlx5_core /sys/class/net/model0/device/driver
diagnoses no_driver "model0 of .* is an RDMA NIC"
holds "$tmp/report" '.findings[0].cure | test("modprobe -a mlx5_ib")'
