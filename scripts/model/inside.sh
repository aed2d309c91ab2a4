#!/usr/bin/env bash
# The doctor's checks of the inside of a host, which has four NICs and four GPUs below two PCIe switches.
profiles=mlx5
export MODELNIC_DEVICES=4 MODELNIC_GPUS=4
# shellcheck source=scripts/model/lib.sh
. "${0%/*}/lib.sh"
pci=/sys/bus/pci/devices
for n in 0 1 2 3; do sysctl -qw net.ipv4.conf.model$n.arp_{ignore=1,announce=2}; done

# names "CAUSE:DEVICE,DEVICE+..." FLAG...: the doctor must give exactly these findings about devices.
names() {
	local status=0
	case_name=$*
	krpingd doctor --json "${@:2}" >"$tmp/report" || status=$?
	holds "[.findings[] | select(.cause != \"same_subnet\") | .cause + \":\" + (.devices // [] | join(\",\"))] | join(\"+\") == \"${1#none}\""
	report_agrees_with "$status"
}

names none
holds 'any(.checks[]; test("model2: its nearest GPU is 0000:a2:00.0.*same PCIe switch"))'
with $pci/0000:a1:00.0/current_link_width 8 names pcie_degraded:0000:a1:00.0
with $pci/0000:a1:00.0/current_link_speed "2.5 GT/s PCIe" names none # An idle GPU does that.
with $pci/0000:a2:00.0/resource "0x00000000a0000000 0x00000000afffffff 0x000000000014220c" names no_gpudirect:0000:a2:00.0
put_acs() { printf '\x0d\x00\x01\x00\x5f\x00%b\x00' "$1" | dd of=$pci/0000:20:02.0/config bs=1 seek=256 conv=notrunc status=none; }
put_acs '\x1d'
names slow_gpudirect:0000:20:02.0
put_acs '\x00'
mkdir $pci/0000:33:00.0/iommu_group
echo identity >$pci/0000:33:00.0/iommu_group/type
names none
with $pci/0000:33:00.0/iommu_group/type DMA-FQ names no_gpudirect:model3
CUDA_VISIBLE_DEVICES=0,1,2 names not_tested:0000:a3:00.0
MODELNIC_GPU_INIT_ERROR=35 names none --no-gpu

# Every path has a limit that the CPU can keep up with, so the figures do not depend on the machine.
limit() { for part in "${@:2}"; do modelnic slow "$part" "$1"; done; }
for n in 0 1 2 3; do echo "2.5 Gb/sec (1X SDR)" >/sys/class/infiniband/model$n/ports/1/rate; done
limit 2 model{0..3}
names none --loopback
holds '.loopback | length == 26 and all(.gbps > 0) and (map(.gpu // empty) | unique | length == 4)'
MODELNIC_GPUDIRECT=0 names none --loopback
holds '.coverage | tostring | test("by design")'
while read -r parts finding; do
	IFS=, read -ra slow <<<"$parts"
	limit 0.2 "${slow[@]}"
	names "$finding" --loopback
	holds '.verdict == "failed"'
	limit 1000 "${slow[@]}"
	limit 2 model{0..3}
done <<'END'
model2 slow:model2
model0,model1 slow:model0+slow:model1
gpu1 slow_gpudirect:0000:a1:00.0
uplink1 slow:0000:11:00.0
uplink0,gpu0 slow:0000:10:00.0+slow_gpudirect:0000:a0:00.0
switch0 slow_gpudirect:0000:10:00.0
gpu0,gpu1 slow_gpudirect:0000:a0:00.0,0000:a1:00.0,0000:10:00.0
END
# These GPUs have no NIC below their switch, so they are compared with each other.
limit 0.2 gpu2
names slow_gpudirect:0000:a2:00.0 --loopback --device model0
holds '.coverage.left_out | tostring | test("full speed of GPU 0000:a3")'
limit 1000 gpu2
modelnic garble gpu3
names corruption:0000:a3:00.0 --loopback
modelnic mend gpu3
modelnic busy gpu0
names not_tested:0000:a0:00.0 --loopback
modelnic mend gpu0

mv /sys/module/nvidia_peermem "$tmp"
names none
MODELNIC_DMABUF=0 names no_gpudirect:model0,model1,model2,model3 --loopback
holds '.verdict == "failed" and any(.findings[].cure; test("modprobe nvidia_peermem"))'

rm $pci/0000:a[23]:00.0
names far_gpu:model2,model3
