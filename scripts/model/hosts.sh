#!/usr/bin/env bash
# Hosts as clusters have them: hundreds of ports, and a container with one device of several.
profiles=mlx5
export MODELNIC_DEVICES=2 MODELNIC_PORTS=255
# shellcheck source=scripts/model/lib.sh
. "${0%/*}/lib.sh"
krpingd devices >"$tmp/out"
same "$(grep -cE '^model0([a-z]|p[0-9]+) ' "$tmp/out")" 255

# Hardware reports its own removal, so a test does not look for it.
pair "" count=1
short=$(grep -c "list devices" "$MODELNIC_TRACE")
pair "" count=3,interval=400ms
same "$(grep -c "list devices" "$MODELNIC_TRACE")" "$short"

modelnic hide model1
mkdir -p /sys/class/infiniband_verbs/uverbs1
echo model1 >/sys/class/infiniband_verbs/uverbs1/ibdev
mkdir -p "$tmp"/dev/{infiniband,shm}
touch "$tmp"/dev/infiniband/{rdma_cm,uverbs0}
unshare --mount sh -ec "mount --bind /dev/shm $tmp/dev/shm; mount --rbind $tmp/dev /dev; krpingd devices" >"$tmp/out"
has "$tmp/out" "^model1 unusable: .*/dev/infiniband/uverbs1 is missing, as in a container"
