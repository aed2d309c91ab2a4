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
# A Terminate, which is the last thing that the capture waits for.
port=$((port + 1))
krping "server,addr=127.0.0.1,port=$port,server_inv" 2>/dev/null &
(krping "client,addr=127.0.0.1,port=$port,mem_mode=mr,crc") 2>/dev/null || true
exits 1 wait $!

dissect() { tshark -r "$tmp/pcap" -o tcp.try_heuristic_first:TRUE --disable-protocol rpcordma --disable-protocol smb_direct "$@" 2>/dev/null; }
has_terminate() { [[ -n $(dissect -Y 'iwarp_rdma.opcode == 7') ]]; }
await has_terminate
kill "$capture"
wait "$capture"
has "$tmp/tcpdump" '^0 packets dropped by kernel'

ours="(ip.src == $LAB_HOST || ipv6.src == 2001:db8::1 || ip.src == 127.0.0.1)"
same "$(dissect -Y "$ours && (_ws.malformed || _ws.expert.severity == error)")" ""
dissect -Y "$ours && iwarp_mpa.fpdu" -V >"$tmp/dissected"
fpdus=$(grep -c 'ULPDU length' "$tmp/dissected")
same "$(grep -c '(Good CRC32)' "$tmp/dissected")" "$fpdus"
[[ $fpdus -gt 600 ]] || fail "tshark found only $fpdus FPDUs"
has "$tmp/dissected" 'STag cannot be Invalidated'
has "$tmp/dissected" 'Differentiated Services Field: 0x68'
echo "ok - tshark: $fpdus FPDUs, none malformed, every CRC good"
