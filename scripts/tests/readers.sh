#!/bin/sh
# The usual ways of reading a file all work on the tree.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
start_daemon
krping "server,$at" &
await stats_are "1 listen"

cp "$mnt/krping" "$tmp/copy"
read -r line <"$mnt/krping"
for text in "$line" "$(cat "$tmp/copy")" "$(head -n 1 "$mnt/krping")" "$(tail -n 1 "$mnt/krping")" \
	"$(grep listen "$mnt/krping")" "$(awk 1 "$mnt/krping")" "$(dd if="$mnt/krping" bs=1 2>/dev/null)"; do
	same "$text" "1 listen"
done
same "$(wc -c <"$mnt/krping")" 9
same "$(cd "$mnt" && cat ./krping >/dev/null && pwd -P)" "$mnt"
has "$mnt/devices" '^iwarp0 '

tail -f "$mnt/kmsg" >"$tmp/followed" &
follower=$!
await grep -q "serving $mnt" "$tmp/followed"
krping "client,$at,count=2,verbose"
await grep -q "ping data: rdma-ping-1: " "$tmp/followed"
kill "$follower"
