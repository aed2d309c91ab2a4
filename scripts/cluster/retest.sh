#!/usr/bin/env bash
# Tests the retest of a repair, and the check before a job. ONLY=REGEX picks some of the cases.
# shellcheck disable=SC2317,SC2016
# shellcheck source=scripts/cluster/lib.sh
. "${0%/*}/lib.sh"
if [[ ! ${CLUSTER_DIR:-} ]]; then
	set -e
	printf '%s\n' repair lists deadline | each_in_a_cluster 8
	CLUSTER_SLURM_CONF=$(printf '%s\n' "Prolog=$(readlink -f "${0%/*}/../examples/prolog")" PrologFlags=Alloc)
	export CLUSTER_SLURM_CONF
	echo prolog | each_in_a_cluster --ssh --slurm 4
	echo node_dies_in_a_job | CLUSTER_SLURM_CONF='' each_in_a_cluster --slurm 4
	exit
fi
fabric=(krpingd fabric --hosts "$CLUSTER_NODES" --rsh on --device roce0 --network "${net}0/24" --quick)
block() { rule "$1" 'udp dport 4791 drop'; }
mend() { on "$1" nft delete table inet fault; }

repair() {
	block node03
	block node06
	fabric_finds blocked:node03+blocked:node06 "${fabric[@]}"
	cp "$tmp/report" "$tmp/first"
	mend node03
	fabric_finds blocked:node06 krpingd fabric --retest "$tmp/first" --rsh on --html "$tmp/page" --junit "$tmp/junit"
	holds '.findings[0].change == "remains" and [.mended[] | [.cause, .hosts]] == [["blocked", ["node03"]]] and (.hosts | length == 5)'
	has "$tmp/summary" '^error blocked (remains): node06'
	has "$tmp/summary" '^mended blocked: node03'
	has "$tmp/page" '<section id="mended">'
	has "$tmp/junit" 'mended blocked'
	cp "$tmp/report" "$tmp/second"
	exits 2 krpingd fabric --retest "$tmp/second" --rsh on --json "$tmp/second" 2>"$tmp/said"
	has "$tmp/said" 'the report that is retested'
	mend node06
	fabric_finds none krpingd fabric --retest "$tmp/second" --rsh on
	holds '[.mended[].hosts] == [["node06"]]'
	exits 2 krpingd fabric --retest "$tmp/report" --rsh on 2>"$tmp/said"
	has "$tmp/said" 'nothing to retest'
}

lists() {
	: >"$tmp/bad"
	"${fabric[@]}" --quiet --exclude "@$tmp/bad" --good-hosts "$tmp/good" >"$tmp/said" 2>&1
	same "$(<"$tmp/said") $(wc -l <"$tmp/good")" " 8"
	block node02
	printf '%s\n' '#!/bin/sh' '[ "$1" != node05 ] && exec on "$@"' | install /dev/stdin "$tmp/rsh"
	exits 1 "${fabric[@]}" --rsh "$tmp/rsh" --quiet --exclude 'node[07-08]' --bad-hosts "$tmp/bad" --good-hosts "$tmp/good" >"$tmp/said" 2>&1
	same "$(xargs <"$tmp/bad"); $(xargs <"$tmp/good")" "node02; node01 node03 node04 node06"
	same "$(grep -o '^[a-z][a-z_ ]*' "$tmp/said" | xargs)" "error blocked incomplete not_tested"
}

deadline() {
	printf '%s\n' '#!/bin/sh' '[ "$1" != node05 ] || exec sleep 600' 'exec on "$@"' | install /dev/stdin "$tmp/rsh"
	exits 3 timeout 30 "${fabric[@]}" --rsh "$tmp/rsh" --deadline 16s --bad-hosts "$tmp/bad" --good-hosts "$tmp/good" >"$tmp/said" 2>&1
	same "$(<"$tmp/bad") $(wc -l <"$tmp/good")" " 7"
	for time in 500ms 1s 2s; do
		exits 3 timeout 30 "${fabric[@]}" --duration 1h --deadline $time --json "$tmp/report" >"$tmp/said" 2>&1
		holds "any(.findings[]; .text | test(\"the deadline of $time has come\"))"
	done
}

drained_after_a_job() {
	timeout 120 srun --nodes 4 true </dev/null >/dev/null 2>&1 || true
	await eval '[[ ! $(squeue -h) ]]'
	same "$(sinfo -h -N -t drain -o %N | xargs)" "$1"
}

# Slurm gives a Prolog no PATH. The mounts of this cluster are its own, and each daemon has a copy of them.
prolog() {
	mkdir "$tmp/default"
	echo "PATH=$(dirname "$(command -v krpingd)"):\$PATH FLAGS='--device roce0 --network ${net}0/24'; logger() { cat \"\$4\" >>$tmp/logged; }" \
		>"$tmp/default/krpingd-prolog"
	for pid in $(pgrep -x slurmd); do nsenter --mount --target "$pid" mount --bind "$tmp/default" /etc/default; done
	drained_after_a_job ""
	[[ ! -e $tmp/logged ]] || fail "a healthy check said $(<"$tmp/logged")"

	for node in node03 node04; do ip link set $node type bridge_slave isolated on; done
	ip link set fabric down
	drained_after_a_job ""
	has "$tmp/logged" '^error .*switches'
	ip link set fabric up
	drained_after_a_job ""
	has "$tmp/logged" '^error .*The link between node0[34] .* and node0[34] ' # Either end may come first.
	for node in node03 node04; do ip link set $node type bridge_slave isolated off; done

	on node02 nft -f - <<<'table inet fault { chain in { type filter hook input priority 0; tcp dport 22 reject with tcp reset; }; }'
	drained_after_a_job ""
	has "$tmp/logged" '^incomplete not_tested: node02'
	mend node02

	block node03
	drained_after_a_job node03
}

# Slurm ends the whole step if one of its nodes dies. The burn-in must go on with the other nodes.
node_dies_in_a_job() {
	krpingd fabric --hosts "$CLUSTER_NODES" --launcher slurm --device roce0 --network "${net}0/24" --quick --load bisection --duration 20s \
		--json "$tmp/report" >"$tmp/summary" 2>"$tmp/progress" </dev/null &
	local run=$! status=0
	await grep -qs 'seconds under load: [1-9]' "$tmp/progress"
	power_off node03
	wait "$run" || status=$?
	found_are unreachable:node03 "$status"
	holds '(.findings[0] | has("time")) and .loads[0].seconds > 0 and ([.hosts[] | select(.state == "passed")] | length == 3)'
}

"$1"
echo "ok - retest: $1"
