#!/usr/bin/env bash
# Tests on the memory of stand-in AMD GPUs.
profiles=mlx5
export MODELNIC_GPUS=2 MODELNIC_GPU_VENDOR=amd
# shellcheck source=scripts/model/lib.sh
. "${0%/*}/lib.sh"
go_tests_pass gpu.test

both ours ours write_bw -a -F -x 3 -q 4 --report_gbits -b --use_rocm=1 -n 20
traced "register gpu=1 by=peer-memory"
has "$tmp/client" "^Using ROCm Device with ID: 1, Name: Stand-in"
has "$tmp/client" "^ Use ROCm memory : ON$"
both ours ours read_bw --use_rocm=0 --use_rocm_dmabuf --validate
traced "register gpu=0 by=dma-buf"
pair gpu=near gpu=1,count=10,validate
holds "$tmp/client" '.gpu == "0000:a1:00.0"'
exits 1 ours write_bw --use_cuda=0 2>"$tmp/said"
has "$tmp/said" "no GPU for CUDA"
