#!/usr/bin/env bash
# Software iWARP completes a Write before it has arrived. Against the real perftest too, the figure must be that of the link.
# The guest also has huge pages to spare, which the host may not have.
# shellcheck source=scripts/interop/lib.sh
. "${0%/*}/lib.sh"
program=$(command -v krpingd)
flags="-R -s 1K -n 300 --report_gbits"

# Both directions are shaped on the host, to 2 Mb/s.
ip link add slow up type ifb
tc qdisc add dev lab0 ingress
tc filter add dev lab0 ingress protocol ip u32 match u32 0 0 action mirred egress redirect dev slow
for link in lab0 slow; do tc qdisc add dev $link root tbf rate 2mbit burst 5k limit 8m; done
at_exit="tc qdisc del dev lab0 ingress; tc qdisc del dev lab0 root; ip link del slow"

is_the_links() {
	awk '/#bytes/ { getline; is_right = $3 <= 0.0022 && $4 <= 0.0022 && $4 > 0.0002 } END { exit !is_right }' "$tmp/report" ||
		fail "the link has 0.002 Gb/s: $(cat "$tmp/report")"
	echo "ok - $1 shows the rate of a slow link"
}

guest "timeout 120 ib_write_bw -F $flags -p $port" >/dev/null </dev/null &
# shellcheck disable=SC2086
krpingd perftest write_bw $flags -p $port --wait 60 "$LAB_GUEST" >"$tmp/report"
wait $!
is_the_links iwarp0

port=$((port + 1))
guest "echo 4 >/proc/sys/vm/nr_hugepages"
# shellcheck disable=SC2086
krpingd perftest write_bw $flags -p $port >/dev/null &
guest "$program perftest write_bw -d siw0 --use_hugepages $flags -p $port --wait 60 $LAB_HOST" >"$tmp/report" </dev/null
wait $!
is_the_links siw0

port=$((port + 1))
guest "echo 0 >/proc/sys/vm/nr_hugepages"
# shellcheck disable=SC2086
krpingd perftest write_bw $flags -p $port >/dev/null 2>&1 &
exits 1 guest "$program perftest write_bw -d siw0 --use_hugepages $flags -p $port --wait 60 $LAB_HOST 2>&1" >"$tmp/report" </dev/null
exits 1 wait $!
has "$tmp/report" "ENOMEM: cannot do --use_hugepages.*vm.nr_hugepages"
echo "ok - --use_hugepages takes huge pages, and says when there are none"
