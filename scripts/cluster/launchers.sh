#!/usr/bin/env bash
# Tests how fabric starts its agents: through a jump host, in Slurm jobs, and from a Prolog. ONLY=REGEX picks some of the cases.
# shellcheck disable=SC2317,SC2016
# shellcheck source=scripts/cluster/lib.sh
. "${0%/*}/lib.sh"
if [[ ! ${CLUSTER_DIR:-} ]]; then
	set -e
	echo jump_host | each_in_a_cluster --ssh 32
	hooks=$(mktemp -d)
	trap 'rm -rf "$hooks"' EXIT
	printf '%s\n' '#!/bin/sh' '[ ! -e /run/cluster/prolog ] || . /run/cluster/prolog' >"$hooks/prolog"
	chmod +x "$hooks/prolog"
	CLUSTER_SLURM_CONF=$(printf '%s\n' SelectType=select/cons_tres SelectTypeParameters=CR_CPU SlurmdParameters=config_overrides \
		"Prolog=$hooks/prolog" PrologFlags=Alloc)
	export CLUSTER_SLURM_CONF CLUSTER_SLURM_CPUS=4
	printf '%s\n' inherited_options whole_nodes prolog | AT_ONCE=3 each_in_a_cluster --ssh --slurm 3
	exit
fi
fabric=(fabric --quick --device iwarp0 --network "${net}0/24" --json "$tmp/report")

# passed_on COUNT: exactly that many hosts took part in pairs that passed.
passed_on() { holds "[.pairs[] | select(.state == \"passed\") | .from, .to] | unique | length == $1"; }

# The sshd of node01 has the default MaxStartups. It is the jump host for the other nodes, of which one has no route.
jump_host() {
	on node01 ip route add unreachable 198.51.100.32
	timeout 300 krpingd "${fabric[@]}" --hosts 'node[02-32]' --rsh "ssh -T -o BatchMode=yes -J node01" >"$tmp/log" 2>&1 || true
	passed_on 30
}

# note_cpus makes each task of a step record how many CPUs the step has on its node.
note_cpus() {
	printf '%s\n' '#!/bin/sh' "echo \$SLURM_CPUS_ON_NODE >>$tmp/cpus" >"$tmp/note"
	chmod +x "$tmp/note"
	export SLURM_TASK_PROLOG=$tmp/note
}

inherited_options() {
	note_cpus
	timeout 120 salloc --quiet --nodes 3 --ntasks-per-node 2 --cpus-per-task 2 env SRUN_CPUS_PER_TASK=2 SLURM_NTASKS_PER_GPU=1 \
		SLURM_STDOUTMODE="$tmp/stolen" SLURM_LABELIO=1 SLURM_EXACT=1 SLURM_MEM_PER_CPU=1 SLURM_MEM_PER_NODE=1 SLURM_HINT=nomultithread \
		krpingd "${fabric[@]}" >"$tmp/log" 2>&1 || true
	passed_on 3
	same "$(xargs <"$tmp/cpus")" "4 4 4"
}

whole_nodes() {
	note_cpus
	timeout 120 krpingd "${fabric[@]}" --launcher slurm --hosts "$CLUSTER_NODES" >"$tmp/log" 2>&1 || true
	passed_on 3
	same "$(xargs <"$tmp/cpus")" "4 4 4"
}

prolog() {
	cat >"$CLUSTER_DIR/prolog" <<-END
		[ "\$SLURMD_NODENAME" = node01 ] || exit 0
		$(command -v krpingd) ${fabric[*]} --launcher slurm 2>$tmp/refusal
		echo \$? >$tmp/status
		$(command -v krpingd) ${fabric[*]} >$tmp/log 2>&1
		exit 0
	END
	timeout 120 srun --nodes 3 true </dev/null
	same "$(<"$tmp/status")" 2
	has "$tmp/refusal" "Prolog or Epilog.*--launcher ssh"
	passed_on 3
}

"$1"
echo "ok - launchers: $1"
