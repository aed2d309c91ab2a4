#!/usr/bin/env bash
# roce0, in a daemon of an ordinary user, against real rping, dapltest and dtest and our own ibverbs
# provider on Soft-RoCE, in both roles.
[[ ${1:-} == inside ]] || exec unshare --mount bash "$0" inside
# shellcheck source=scripts/interop/lib.sh
. "${0%/*}/lib.sh"
ours=$LAB_HOST
# shellcheck source=scripts/interop/dapl.sh
. "${0%/*}/dapl.sh"
export KRPINGD_DEVICE=roce0

own_fuse_device 666
echo user_allow_other >"$tmp/fuse.conf"
mount --bind "$tmp/fuse.conf" /etc/fuse.conf
there=$(command -v krpingd)
cp "$there-static" "$tmp/krpingd"
krpingd() { exec setpriv --reuid 65534 --regid 65534 --clear-groups "$tmp/krpingd" "$@"; }
start_daemon --group 65534
same "$(stat -c %u "/proc/$daemon/task")" 65534

for size in 64 65535; do
	client_against_rping "$LAB_GUEST" "$size" 10
	client_against_rping 2001:db8::2 "$size" 10 tos=0x68
	server_against_rping "$LAB_HOST" "$size" 10
	server_against_rping 2001:db8::1 "$size" 10
done
client_against_rping "$LAB_GUEST" 4099 3 mem_mode=mw
server_against_rping "$LAB_HOST" 4099 3 read_inv,local_dma_lkey
refused ECONNREFUSED "is a server listening" "client,addr=$LAB_GUEST,port=1,wait=0"

# The pause outlasts the keepalive's.
for options in size=1M server_inv,mem_mode=mw rlat,size=100k wlat,size=9k bw,size=64k bw,duplex,size=9k count=2,interval=11; do
	[[ $options == count=* ]] || options+=,count=10
	port=$((port + 1))
	krping "server,addr=$LAB_HOST,port=$port,background,name=here"
	guest "$there run client,addr=$LAB_HOST,port=$port,validate,$options" >"$tmp/there"
	ctl here wait
	has "$tmp/there" " passed: role=client device=rxe0 "
	if [[ $options != *interval* ]]; then
		guest "$there run server,addr=$LAB_GUEST,port=$port" >"$tmp/there" &
		krping "client,addr=$LAB_GUEST,port=$port,validate,wait=60,name=here,$options"
		wait $!
		has "$tmp/there" " passed: role=server device=rxe0 "
	fi
	result_has here '"icrc_errors":0,'
	echo "ok - roce0 and rxe0: $options"
done

# Linux takes whatever MTU a request names, so a client on a larger link must be told the server's.
ip link set lab0 mtu 9000
client_against_rping "$LAB_GUEST" 20000 3 mtu=1024,name=jumbo
result_has jumbo '"mtu":1024'
ip link set lab0 mtu 1500

against_real_dapl roce0

nft add table inet loss
for hook in prerouting postrouting; do
	nft add chain inet loss "$hook" "{ type filter hook $hook priority 0; }"
	nft add rule inet loss "$hook" udp dport 4791 @th,64,8 != 0x64 numgen random mod 50 == 0 drop
done
# The random loss can spare all 40 Sends of the client, so one of them is always dropped. 0x04 is the opcode of a Send.
nft add rule inet loss postrouting ip saddr "$LAB_HOST" udp dport 4791 @th,64,8 0x04 numgen inc mod 1000 == 5 drop
client_against_rping "$LAB_GUEST" 20000 20 name=lossy
krping "server,addr=$LAB_HOST,port=1234,background"
guest "$there run client,addr=$LAB_HOST,port=1234,bw,size=20000,count=30" >"$tmp/there"
has "$tmp/there" "counters rose.*\(retry\|seq\)"
nft delete table inet loss
result_has lossy '"retransmitted":[1-9]'
has "$mnt/devices" '^roce0 .*malformed:0,.*icrc:0,'
echo "ok - and that was through 2% loss"
