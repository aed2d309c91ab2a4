#!/usr/bin/env bash
# What cannot be done is refused, with the cure, and no device is swapped for another.
# shellcheck source=scripts/interop/guest/lib.sh
. "${0%/*}/lib.sh"
start_daemon
here=addr=$LAB_GUEST,port=$port
lacking=(mem_mode=fastreg read_inv local_dma_lkey crc)
[[ $device == rxe0 ]] || lacking+=(mem_mode=mw)
for option in "${lacking[@]}"; do
	for role in server client; do refused EOPNOTSUPP "cannot do $option: device $device lacks" "$role,$here,$option"; done
done
# Its server only sends the invalidation, which siw can.
[[ $device == rxe0 ]] || refused EOPNOTSUPP "cannot do server_inv: device $device lacks" "client,$here,server_inv"
refused ECONNREFUSED "is a server listening" "client,$here,wait=0.5"

krping "server,addr=2001:db8::2,port=$port,background,name=other"
refused ECONNREFUSED "is a server listening" "client,$here,wait=0.5"
ctl other stop

pair 127.0.0.1 ""
result_has client '"device":"iwarp0"'
/bin/ip addr add 198.51.100.1/24 dev dummy0
/bin/ip link set dummy0 up
for role in server client; do
	refused ENODEV "no kernel RDMA device serves 198.51.100.1; .* give dev=iwarp0" "$role,addr=198.51.100.1,port=$port"
	for addr in 198.51.100.1 127.0.0.1; do
		refused ENODEV "device $device does not serve $addr" "$role,addr=$addr,port=$port,dev=$device"
	done
done
/bin/ip addr flush dev dummy0

exits 1 krpingd-static run "client,$here" 2>"$tmp/said"
has "$tmp/said" "ENODEV: .*build with -tags ibverbs; dev=iwarp0"
krpingd-static devices | grep -q "^$device unusable: " || fail "the static build hides $device"

without_nodes() { unshare --mount sh -c "mount -t tmpfs none /dev/infiniband && $*"; }
exits 1 without_nodes krpingd run "client,$here" 2>"$tmp/said"
has "$tmp/said" "ENODEV: .*/dev/infiniband is missing: .*--device /dev/infiniband"

exits 1 setpriv --bounding-set -ipc_lock prlimit --memlock=65536 krpingd run "client,$here,size=1M" 2>"$tmp/said"
has "$tmp/said" "locked memory is limited to 64 KiB: raise that with ulimit -l"
echo "ok - refusals on $device"
