#!/usr/bin/env bash
# Tests on the memory of the stand-in GPUs: perftest's flags, krping's gpu=, and what each says when it cannot have a GPU.
profiles="default mlx5"
export MODELNIC_GPUS=2
# shellcheck source=scripts/model/lib.sh
. "${0%/*}/lib.sh"
need ib_write_bw
cd "$tmp"

if [[ ! $MODELNIC_PROFILE ]]; then # Debian's perftest has no CUDA, and each end chooses its own memory.
	# shellcheck disable=SC2317 # both calls it
	on_gpu() { ours "$@" --use_cuda=0; }
	for test in write_bw read_bw send_bw read_lat send_lat; do
		both real_perftest on_gpu $test
		both on_gpu real_perftest $test
		traced "register gpu=0"
	done
	exit
fi
go_tests_pass gpu.test

# These command lines are in public health checks and in vendors' guides.
while read -ra line; do both ours ours "${line[@]}"; done <<'END'
write_bw -s 1048576 --report_gbits --use_cuda=0
write_bw --use_cuda=0 --report_gbits -D 2 --out_json --out_json_file=o.json
write_bw -F -x 3 --report_gbits --use_cuda=0 -a -n 20
write_bw -i 1 -s 65536 --report_gbits -q 1 -n 1000 --use_cuda=0 --use_cuda_dmabuf
read_bw -a -R -T 41 -F -x 3 -m 4096 --report_gbits -q 1 --use_cuda=0 --use_cuda_dmabuf -n 20
END
holds o.json '.test_info.cuda_device == 0'
traced "register gpu=0 by=dma-buf"
has client "^CUDA device 1: PCIe address is A1:00$"
has client "^using DMA-BUF for GPU buffer address"
has client "^destroying current CUDA Ctx$"

both ours ours send_bw --use_cuda_bus_id=00000000:A1:00.0 --validate
traced "register gpu=1 by=peer-memory"
has client "^Picking GPU number 1$"
CUDA_VISIBLE_DEVICES=1 both ours ours read_bw --use_cuda=0 -q 3 --mr_per_qp --validate
traced "register gpu=1 "
for test in write_bw read_lat send_lat atomic_bw atomic_lat "write_lat --write_with_imm" "write_bw -b" "send_bw -c UD" "send_bw --use-srq"; do
	# shellcheck disable=SC2086
	both ours ours $test --use_cuda=1 --validate
done

for test in count=20,validate count=20,mem_mode=dma bw,count=500,validate bw,op=read,count=500,validate bw,op=send,count=500,validate \
	bw,duplex,count=500,qps=2 rlat,count=100,validate; do
	pair gpu=1 "gpu=near,size=16k,$test"
	holds client '.gpu == "0000:a0:00.0"'
	holds server '.gpu == "0000:a1:00.0"'
	traced "register gpu=0 by=dma-buf"
done
MODELNIC_DMABUF=0 pair "" gpu=a1:00.0,count=3
traced "register gpu=1 by=peer-memory"
pair "" count=3
lacks "$MODELNIC_TRACE" gpu

# The number of calls to the driver does not depend on the number of messages.
calls() {
	"$@"
	grep -c 'gpu call' "$MODELNIC_TRACE"
}
same "$(calls pair gpu=0 gpu=0,bw,count=10)" "$(calls pair gpu=0 gpu=0,bw,count=20000)"
same "$(calls both ours ours send_bw --use_cuda=0 -n 10)" "$(calls both ours ours send_bw --use_cuda=0 -n 20000)"

# says PATTERN COMMAND...: the command must fail with those words.
says() {
	if "${@:2}" >said 2>&1; then fail "${*:2} passed"; fi
	has said "$1"
}
# pair_says PATTERN FLAG...: the same for two ends of perftest.
pair_says() {
	port=$((port + 1))
	ours "${@:2}" -p $port >said 2>&1 &
	ours "${@:2}" -p $port localhost >>said 2>&1 || true
	if wait $!; then fail "${*:2} passed"; fi
	has said "$1"
}
# krping_says PATTERN SERVER_OPTIONS CLIENT_OPTIONS
krping_says() {
	port=$((port + 1))
	krpingd run "server,addr=$nic,port=$port,wait=60,$2" >server.log 2>&1 &
	if krpingd run "client,addr=$nic,port=$port,wait=60,$3" >client.log 2>&1; then fail "$3 passed"; fi
	kill $! 2>/dev/null || true
	wait $! || true
	cat {server,client}.log >said
	has said "$1"
}

modelnic garble gpu1
pair_says "mismatch" write_bw --use_cuda=1 --validate
krping_says "mismatch" gpu=1 count=5
krping_says "mismatch" "" gpu=1,bw,op=read,count=500,validate
modelnic mend gpu1

says "No such device ID (7) exists in system: CUDA shows the GPUs 0 (0000:a0:00.0), 1" ours write_bw --use_cuda=7
says "no GPU for ROCm" ours write_bw --use_rocm=0
says "CUDA DMA-BUF cannot be used without CUDA" ours write_bw --use_cuda_dmabuf --use_cuda=0
says "write_with_imm" ours write_lat --use_cuda=0
says "inline" ours send_bw --use_cuda=0 -s 8 -I 64
says "use_data_direct" ours write_bw --use_cuda=0 --use_cuda_dmabuf --use_data_direct
pair_says "software" write_bw --use_cuda=0 -d roce0
MODELNIC_CUDA_VERSION=11040 says "DMA-BUF is not supported on this GPU.*11.7" ours write_bw --use_cuda=0 --use_cuda_dmabuf
MODELNIC_GPU_INIT_ERROR=35 says "CUDA_ERROR_INSUFFICIENT_DRIVER.*driver" ours write_bw --use_cuda=0
MODELNIC_GPU_MIB=1 pair_says "has 1 MiB" write_bw --use_cuda=0 -s 4194304
MODELNIC_DMABUF=0 pair_says "OFED stack does not support DMA-BUF" write_bw --use_cuda=0 --use_cuda_dmabuf
MODELNIC_GPUDIRECT=0 krping_says "by design" "" gpu=0,count=1
LD_LIBRARY_PATH='' says "libcuda.so.1.*install" ours write_bw --use_cuda=0
says "No such device ID" krpingd run "server,addr=$nic,port=9000,gpu=7"
says "software" krpingd run "server,addr=$nic,port=9000,gpu=0,dev=iwarp0"
says "wlat" krpingd run "client,addr=$nic,port=9000,gpu=0,wlat"
modelnic busy gpu0
says "CUDA_ERROR_OUT_OF_MEMORY" ours write_bw --use_cuda=0
modelnic mend gpu0

rm -r /sys/module/nvidia_peermem
pair_says "Couldn't allocate MR with error=14" write_bw --use_cuda=0
has said "nvidia_peermem.*or give --use_cuda_dmabuf"
pair "" gpu=0,count=3
MODELNIC_DMABUF=0 krping_says "nvidia_peermem" "" gpu=0,count=3
