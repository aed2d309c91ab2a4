#!/bin/sh
# rping as a command, a link and a file: its output, its messages and its exit statuses.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
ln -s "$(command -v krpingd)" "$tmp/rping"
cd "$tmp"
if grep -q rdma_rxe /proc/modules 2>/dev/null; then devices=iwarp0; else devices="iwarp0 roce0"; fi

# serve ARG...: starts a server. Its client waits for it.
serve() {
	./rping -s -a "$ip" "$@" >server.out 2>server.err &
	server=$!
}
# client STATUS ARG...
client() {
	status=$1
	shift
	exits "$status" ./rping -c -a "$ip" --wait 60 "$@" >client.out 2>client.err
}
is() { same "$(cat "$1")" "$2"; }
starts() { same "$(head -n "$(echo "$2" | wc -l)" "$1")" "$2"; }
pings() {
	printf '%s\n' "${1}ping data: rdma-ping-0: ABCDEFGHIJKLMNOPQRSTUVWXYZ[\\]^_\`abcdefghijklmnopqr" \
		"${1}ping data: rdma-ping-1: BCDEFGHIJKLMNOPQRSTUVWXYZ[\\]^_\`abcdefghijklmnopqrs"
}

for device in $devices; do
	serve -vV -C100 --device "$device"
	client 0 -vV -C2 -q --device "$device"
	wait "$server"
	is client.out "$(pings '')"
	is server.out "$(pings 'server ')"
	is client.err "client DISCONNECT EVENT..."
	is server.err "server DISCONNECT EVENT...
wait for RDMA_READ_ADV state 10"
done

# The whole of the largest ping is printed, and nothing without -v.
serve -S 65535 -p 9999
client 0 -v -C 1 -S 65535 -p 9999 -I "$ip"
wait "$server"
same "$(wc -c <client.out)" $((11 + 65534 + 1))
is server.out ""

serve -d
client 0 -d -C 1 -v
wait "$server"
starts client.out "count 1
verbose"
for line in 'created cm_id 0x[0-9a-f]*$' 'cma_event type RDMA_CM_EVENT_ESTABLISHED cma_id 0x[0-9a-f]* (parent)' 'rdma_connect successful' \
	'rping_setup_buffers called on cb 0x' 'allocated & registered buffers...' 'RDMA addr .* len 64' 'ping data: ' 'destroy cm_id'; do
	has client.out "^$line"
done
has server.out '^cma_event type RDMA_CM_EVENT_CONNECT_REQUEST cma_id 0x[0-9a-f]* (child)'
has server.out '^server received read complete'
if grep -i -e krping -e session client.out server.out; then fail "that is not rping's"; fi

# Bad flags
for flags in "" -x -h "-t 1" "-c -S" -vV; do
	# shellcheck disable=SC2086
	exits 22 ./rping $flags >client.out 2>client.err
	starts client.out "rping -s [-vVd] [-S size] [-C count] [-a addr] [-p port]"
	is client.err ""
done
for size in 22 65536 4k; do
	client 22 -S "$size"
	is client.err "Invalid size $size (valid range is 23 to 65536)"
	is client.out ""
done
client 22 -C -1
is client.err "Invalid count -1"
client 22 -p 65536
client 22 "$ip"
has client.err "needs -a"
for host in "$ip,count=1" fe80::1%lo,bw; do
	client 22 -a "$host"
	has client.out "^getaddrinfo failed"
done
client 22 --timeout soon
client 22 --json -S 1
has client.out '"tool":"rping".*"errno":"EINVAL"'

# Where the real one hangs or exits with 0
client 255 --wait 0
starts client.err "rdma_connect: Connection refused
connect error -1"
has client.err " failed: .*ECONNREFUSED: .*is a server listening there? .*--wait sets this"

serve --fault reject
client 255
exits 255 wait "$server"
starts client.err "cma event RDMA_CM_EVENT_REJECTED, error -104"

serve
client 255 -V --fault corrupt@3
exits 255 wait "$server"
starts client.err "data mismatch!"
has client.err "^rping client failed: -1"
has server.err "^wait for RDMA_READ_ADV state 10"
has server.err "went away after 4 pings"

serve --fault disconnect@3
client 255
exits 255 wait "$server"
has client.err "^wait for RDMA_WRITE_ADV state 10"

serve
client 255 -S 65
exits 255 wait "$server"
starts server.err "cq completion failed status 4"
has server.err "size is 65 and the server's is 64: give both the same -S"

# A client never pauses, so a server does not wait for ever for its next ping.
serve --timeout 2
krpingd run "client,addr=$ip,port=7174,wait=60,interval=1000" >/dev/null 2>&1 &
exits 255 wait "$server"
exits 1 wait $!
has server.err "ETIMEDOUT: .*--timeout sets this"

# One signal ends it, even when nobody reads its output.
mkfifo full
exec 3<>full
serve -S 65535 -v
./rping -c -a "$ip" --wait 60 -S 65535 -v >full 2>client.err &
await grep -q '^server ping data: rdma-ping-0' server.out
kill $!
exits 130 wait $!
exec 3<&-
exits 255 wait "$server"

# A standing server has the name by which scripts end it.
serve -P -v
client 0 -C 2
client 0 -C 2 -I localhost
is "/proc/$server/comm" rping
exits 255 ./rping -s -a "$ip" 2>client.err
starts client.err "rdma_bind_addr: Address already in use"
./rping -c -a "$ip" -v 2>client.err | head -n 2 >client.out
is client.out "$(pings '')"
kill "$server"
wait "$server"
starts server.out "$(pings 'server ' && pings 'server ')"

# The file
echo "rping -s -P -a $ip --name standing" >start
start_daemon --start "$tmp/start"
await grep -q '^1 server ping listening iwarp0 0 ' "$mnt/rping"
echo "-c -a $ip -vV -C 2 --name client" >"$mnt/rping"
result_has client '"tool":"rping".*"state":"passed".*"iterations":2,'
starts "$mnt/sessions/client/log" "$(pings '')"
has "$mnt/sessions/client/log" "^rping: session [0-9]* (client) passed: "
krping "client,addr=$ip,port=7174,count=1,validate"
gives "No such device" "$mnt/rping" "-c -a $ip --device mlx5_9"
gives "Invalid argument" "$mnt/rping" "-c -a $ip --device iwarp0,bw"
gives "Invalid argument" "$mnt/rping" "-c -S 1"
last_line_has "EINVAL: Invalid size 1 "
ctl standing stop
result_has standing '"state":"passed".*"clients":{"passed":2,'
