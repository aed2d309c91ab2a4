#!/bin/bash
# The default of --max-memory is half of the lowest limit among the process's cgroup and its parents.
# The cgroups are plain files that this test makes. The program finds them through a /proc of its own.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/../lib.sh"
need root

# shellcheck disable=SC2016
in_cgroup=(unshare --mount sh -c 'mount --bind "$0" /proc && exec "$@"' "$tmp/fake")

# ask FLAG... OPTIONS: runs a client that must fail for lack of memory, before it connects.
ask() { exits 1 "${in_cgroup[@]}" krpingd run "$@" >"$tmp/said" 2>&1; }

mkdir -p "$tmp/fake/self" "$tmp/v2/pod/container" "$tmp/v1/pod/container"
echo "0::/pod/container" >"$tmp/fake/self/cgroup"
echo "30 20 0:30 / $tmp/v2 rw - cgroup2 cgroup2 rw" >"$tmp/fake/self/mountinfo"
echo max >"$tmp/v2/pod/memory.max"
echo $((200 << 20)) >"$tmp/v2/pod/container/memory.max"
ask "client,$at,size=60M"
has "$tmp/said" "EAGAIN: .*the limit of $((100 << 20)) for buffers"
echo $((180 << 20)) >"$tmp/v2/pod/memory.max"
ask "client,$at,size=60M"
has "$tmp/said" "EAGAIN: .*the limit of $((90 << 20)) for buffers"

echo "4:memory:/pod/container" >"$tmp/fake/self/cgroup"
echo "30 20 0:30 / $tmp/v1 rw - cgroup cgroup rw,memory" >"$tmp/fake/self/mountinfo"
echo 9223372036854771712 >"$tmp/v1/pod/container/memory.limit_in_bytes"
echo "hierarchical_memory_limit $((170 << 20))" >"$tmp/v1/pod/container/memory.stat"
ask "client,$at,size=60M"
has "$tmp/said" "EAGAIN: .*the limit of $((85 << 20)) for buffers"

# The kernel would grant this memory and then kill the process, so a higher --max-memory must not admit it.
ask --max-memory 10G "client,$at,size=64M"
has "$tmp/said" "ENOMEM: .*that the cgroup's memory limit leaves for tests"

# Neither large buffers nor the garbage of many connections may take a standing server past the limit.
"${in_cgroup[@]}" krpingd run "server,$at,persist" >"$tmp/log" 2>&1 &
server=$!
at_exit="kill $server; wait $server || true"
# A client is refused if the server has not yet freed the memory of the last one.
served() { krpingd run "client,$at,$1" >"$tmp/said" 2>&1; }
for _ in {1..4}; do
	await served size=60M,count=1
	await served bw,size=60k,qps=120,count=1200,crc
	await served bw,op=read,size=8M,qps=4,count=8
done
peak=$(awk '/^VmHWM/ { print int($2 / 1024) }' "/proc/$server/status")
echo "the server's peak was $peak MiB"
[ "$peak" -lt 170 ] || fail "the server took $peak MiB, and its cgroup allows 170"
