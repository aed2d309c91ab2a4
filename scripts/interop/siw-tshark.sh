#!/usr/bin/env bash
# With CRCs on, siw takes what iwarp0 sends, and tshark finds nothing malformed and every CRC good.
# shellcheck source=scripts/interop/lib.sh
. "${0%/*}/lib.sh"
start_daemon

tcpdump -i any -Z root --immediate-mode -B 65536 -U -w "$tmp/pcap" "tcp and not port 2323" 2>"$tmp/tcpdump" &
capture=$!
await grep -q "listening on" "$tmp/tcpdump"

# These sizes put the padding of the last FPDU on each side of a segment's end.
for size in 65 1423 1425 1429 4099 65535; do
	client_against_rping "$LAB_GUEST" "$size" 3 crc
	server_against_rping "$LAB_HOST" "$size" 3 crc
done
server_against_rping 2001:db8::1 65535 3 crc
for options in size=1 size=3,server_inv size=200k,read_inv size=65537,mem_mode=mw; do
	port=$((port + 1))
	krping "server,addr=127.0.0.1,port=$port,$options" &
	krping "client,addr=127.0.0.1,port=$port,count=3,validate,crc,tos=0x68,$options"
	wait $!
done
# A Write to a key that does not exist draws a Terminate, the last thing that the capture waits for.
port=$((port + 1))
krping "server,addr=127.0.0.1,port=$port,background,name=last"
exec 3<>"/dev/tcp/127.0.0.1/$port"
printf 'MPA ID Req Frame\x50\x02\x00\x04\x00\x01\x00\x01' >&3
head -c 24 <&3 >/dev/null
printf '\x00\x11\xc1\x40\x00\x00\x22\x02\x00\x00\x00\x00\x00\x00\x00\x00abc\x00\xfd\xeb\x79\x6e' >&3
gives "Protocol error" "$mnt/sessions/last/ctl" wait
exec 3>&-

dissect() { tshark -r "$tmp/pcap" -o tcp.try_heuristic_first:TRUE --disable-protocol rpcordma --disable-protocol smb_direct "$@" 2>/dev/null; }
has_terminate() { [[ -n $(dissect -Y 'iwarp_rdma.opcode == 7') ]]; }
await has_terminate
kill "$capture"
wait "$capture"
has "$tmp/tcpdump" '^0 packets dropped by kernel'

ours="(ip.src == $LAB_HOST || ipv6.src == 2001:db8::1 || ip.src == 127.0.0.1)"
dissect -Y "$ours && (_ws.malformed || _ws.expert.severity == error)" >"$tmp/malformed" || fail "tshark refused the filter"
lacks "$tmp/malformed" .
dissect -Y "$ours && iwarp_mpa.fpdu" -V >"$tmp/dissected"
fpdus=$(grep -c 'ULPDU length' "$tmp/dissected")
same "$(grep -c '(Good CRC32)' "$tmp/dissected")" "$fpdus"
[[ $fpdus -gt 600 ]] || fail "tshark found only $fpdus FPDUs"
has "$tmp/dissected" 'Invalid STag'
has "$tmp/dissected" 'Differentiated Services Field: 0x68'
echo "ok - tshark: $fpdus FPDUs, none malformed, every CRC good"
