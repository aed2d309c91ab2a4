#!/usr/bin/env bash
# Real rping on Soft-iWARP completes validated pings with iwarp0, in both roles.
# shellcheck source=scripts/interop/lib.sh
. "${0%/*}/lib.sh"
start_daemon

for size in 64 65535; do
	client_against_rping "$LAB_GUEST" "$size" 10
	client_against_rping 2001:db8::2 "$size" 10
	server_against_rping "$LAB_HOST" "$size" 10
	server_against_rping 2001:db8::1 "$size" 10
done
for options in mem_mode=mr mem_mode=mw mem_mode=dma; do
	client_against_rping "$LAB_GUEST" 4099 3 "$options"
done
server_against_rping "$LAB_HOST" 4099 3 read_inv,local_dma_lkey

# siw can miss a first message that comes promptly, which would hang some of these.
for _ in {1..50}; do client_against_rping "$LAB_GUEST" 64 1; done >"$tmp/connects"
accepts=10
[[ -z ${INTEROP_ALL:-} ]] || accepts=50
for _ in $(seq "$accepts"); do server_against_rping "$LAB_HOST" 64 1; done >>"$tmp/connects"
uniq -c "$tmp/connects"

# rping exits with 0 after each of these failures. krpingd does not.
port=$((port + 1))
rping 15 -s -a "$LAB_GUEST" -p "$port" -S 64 >/dev/null &
refused EPROTO "out of bounds (1/1/1).*size less than 200" "client,addr=$LAB_GUEST,port=$port,size=200,wait=60"
wait $!
echo "ok - a smaller rping server is a failure"

port=$((port + 1))
krping "server,addr=$LAB_HOST,port=$port,server_inv" 2>/dev/null &
server=$!
await listening
rping 15 -c -a "$LAB_HOST" -p "$port" -C 3 >/dev/null
exits 1 wait "$server"
last_line_has " failed: .*invalid STag (0/1/0).*which rping has not"
echo "ok - server_inv against rping is a failure"
