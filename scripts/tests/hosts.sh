#!/bin/sh
# The all-pairs example passes among three hosts in network namespaces, and finds a cut route.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
need root
need /bin/ip

# Everything happens inside a network and a mount namespace of the test's own.
if [ "${1:-}" != inside ]; then
	# shellcheck disable=SC2086
	unshare --net --mount $TEST_SH "$0" inside
	exit
fi
mount -t tmpfs run /run
/bin/ip link add hub up type bridge
hosts=
for n in 1 2 3; do
	/bin/ip netns add "h$n"
	/bin/ip link add "port$n" up master hub type veth peer name eth0 netns "h$n"
	/bin/ip -n "h$n" addr add "192.0.2.$n/24" dev eth0
	/bin/ip -n "h$n" link set eth0 up
	hosts="$hosts h$n=192.0.2.$n"
done
cat >"$tmp/rsh" <<'RSH'
#!/bin/sh
/bin/ip netns exec "$1" sh -c "$2"
exit 0 # as pdsh does
RSH
chmod +x "$tmp/rsh"
export RSH="$tmp/rsh" OPTIONS=count=20,size=100k,validate

# shellcheck disable=SC2086
"${0%/*}/../examples/all-pairs" $hosts >"$tmp/out"
same "$(grep -c '^PASS h. -> h.  p50 [0-9.]* us$' "$tmp/out")" 6

/bin/ip -n h1 route add unreachable 192.0.2.3
exits 1 env WAIT=2 OPTIONS=count=1,timeout=2 "${0%/*}/../examples/all-pairs" h1=192.0.2.1 h3=192.0.2.3 >"$tmp/out"
has "$tmp/out" '^FAIL h1 -> h3$'
has "$tmp/out" 'role=client .*EHOSTUNREACH'
