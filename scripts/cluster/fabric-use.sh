#!/usr/bin/env bash
# fabric on a healthy cluster, with hosts that cannot take part, and when it is stopped.
# shellcheck disable=SC2317
# shellcheck source=scripts/cluster/lib.sh
. "${0%/*}/lib.sh"
if [[ ! ${CLUSTER_DIR:-} ]]; then
	set -e
	printf '%s\n' rails odd_hosts {power_cut,stopped}' '{ssh,slurm} suspended baseline odd_slurm_node refusals | AT_ONCE=3 each_in_a_cluster --ssh --slurm 4
	echo healthy | each_in_a_cluster --ssh --slurm 8
	exit
fi
plain=(--device roce0 --network "${net}0/24")
fabric=(krpingd fabric --hosts "$CLUSTER_NODES" "${plain[@]}")

healthy() {
	for run in $(seq "${RUNS:-2}"); do
		if ((run % 2)); then fabric_finds none "${fabric[@]}"; else fabric_finds none salloc --quiet --nodes 8 krpingd fabric "${plain[@]}"; fi
		holds '(.endpoints | length) == 8 and (.pairs | length == 56 and all(.state == "passed" and .gbps > 0 and .latency_us > 0))'
	done
	has "$tmp/summary" "^8 node08  *[0-9]"
	nothing_is_left || fail "something is left: $(ps -e)"
}

# Software is never used unless it is named. With no --network each network is a rail.
# The wrapper runs its words as they are, as kubectl exec does.
rails() {
	cat >"$tmp/my rsh" <<-'END'
		#!/bin/sh
		echo "$2" >>"$1"
		node=${2%.example}
		shift 2
		exec nsenter --net="/run/netns/$node" "$@"
	END
	chmod +x "$tmp/my rsh"
	use_family 6
	for n in 3 4; do on node0$n "ip addr flush dev eth0 scope global; $(add_address $n eth0)"; done
	fabric_finds software_only:node01,node02,node03,node04 krpingd fabric --hosts "$CLUSTER_NODES" --rsh on
	holds '.verdict == "failed" and (.pairs | length) == 0'
	fabric_finds differs:node01.example krpingd fabric --device iwarp0 --hosts "$CLUSTER_NODES,node01.example" --rsh "'$tmp/my rsh' $tmp/started"
	holds '[.endpoints[].rail] | unique == ["198.51.100.0/24", "2001:db8::/64"]'
	holds '(.pairs | length == 24 and all(.state == "passed"))'
	same "$(wc -l <"$tmp/started")" 5
}

odd_hosts() {
	cat >"$tmp/rsh" <<-'END'
		#!/bin/sh
		host=$1
		shift
		case $host in
		node01) printf 'Welcome!\r\n{"a": 1}\nLast login: never' && exec ssh "$host" "$@" ;;
		node02) [ "$1" = krpingd ] || { echo "sh: $1: not found" >&2 && exit 127; } ;;
		bare) exec sh -c 'no-such-krpingd' ;;
		rude) printf '<script>$(id)\033[2J\n' >&2 && exit 255 ;;
		down) exec ssh -o BatchMode=yes no-such-host ;;
		esac
		exec on "$host" "$@"
	END
	chmod +x "$tmp/rsh"
	printf '\xef\xbb\xbf# rack 1\r\nnode01 slots=8\r\n\r\nnode02, node03 # two\r\nnode01\r\nbare\r\nrude\r\ndown' >"$tmp/hosts"
	fabric_finds not_tested:bare+not_tested:down+not_tested:rude \
		krpingd fabric --hosts "@$tmp/hosts" --rsh "$tmp/rsh" "${plain[@]}" --html "$tmp/html" --junit "$tmp/xml"
	holds '.pairs | length == 6 and all(.state == "passed")'
	for phrase in "bare .*no krpingd" "down .*Could not resolve" 'rude .*\\x1b'; do
		has "$tmp/summary" "$phrase"
	done
	has "$tmp/html" '&lt;script&gt;'
	has "$tmp/xml" 'tests="6" failures="0" errors="3"'
}

odd_slurm_node() {
	scontrol update nodename=node02 state=drain reason=repair
	fabric_finds not_tested:node02 "${fabric[@]}" --launcher slurm
	has "$tmp/summary" "drained: repair"
	exits 3 krpingd fabric --launcher slurm --hosts 'other[1-2]' >"$tmp/said" 2>&1
	has "$tmp/said" "salloc: error"
}

are_serving() { on node04 ss -Hlun | grep -q :4791; }
stopped() {
	rule node03 drop # which keeps it busy
	for signal in INT KILL; do
		env --default-signal=INT "${fabric[@]}" --launcher "$1" --json "$tmp/$signal" >"$tmp/said" 2>&1 &
		await are_serving
		exits 1 nothing_is_left
		kill -s "$signal" $!
		if [[ $signal == KILL ]]; then
			exits 137 wait $! 2>/dev/null
		else
			status=0
			wait $! || status=$?
			has "$tmp/said" "stopped before the test was over"
			cp "$tmp/INT" "$tmp/report"
			report_agrees_with "$status"
			holds 'any(.findings[]; .cause == "not_tested") and all(.hosts[]; .state != "passed")'
		fi
		await nothing_is_left
	done
}

power_cut() {
	rule node03 drop
	{ await are_serving && ip link set node04 down && ip link set mnode04 down; } &
	[[ $1 == ssh ]] || fabric=(salloc --quiet --nodes 4 "${fabric[@]}")
	fabric_finds one_way:node03+unreachable:node04 "${fabric[@]}"
	holds '[.pairs[] | select(.state == "passed")] | length == 2'
}

# For longer than any call may take.
suspended() {
	{ await are_serving && pid=$(pgrep -f '^krpingd fabric --hosts') && kill -s STOP "$pid" && sleep 22 && kill -s CONT "$pid"; } &
	fabric_finds none "${fabric[@]}" --parallel 1
	holds '.seconds > 22'
}

# All are slowed alike, so only a baseline or a bound can tell.
baseline() {
	fabric_finds none "${fabric[@]}"
	for n in 1 2 3 4; do tc qdisc add dev node0$n root tbf rate 20mbit burst 64k latency 50ms; done
	fabric_finds slow:node01,node02,node03,node04 "${fabric[@]}" --baseline "$tmp/report"
	has "$tmp/summary" "the baseline has"
	fabric_finds slow:node01,node02 krpingd fabric --hosts node01,node02 "${plain[@]}" --min-gbps 1
	has "$tmp/summary" "the bound is 1 Gb/s"
	holds '.pairs | all(.state == "slow" and .gbps > 0.005 and .gbps < 0.03)'
}

refusals() {
	echo '{"format":2}' >"$tmp/newer"
	while IFS='|' read -r phrase flags; do
		eval "exits 2 krpingd fabric $flags" 2>"$tmp/said"
		has "$tmp/said" "$phrase"
	done <<-'END'
		give the hosts|
		two hosts or more|--hosts node01,node01
		in one list|--hosts a,b --hosts c,d
		in one list|--hosts a,b,c,d --exclude a --exclude b
		already has "roce0"|--hosts a,b --device roce0 --device iwarp0
		already has "90%"|--hosts a,b --min-gbps 90% --min-gbps 5
		once for each|--hosts a,b --baseline one --baseline two
		once for each|--retest one --retest two
		more than 65536|--hosts 'n[1-9999999]'
		taken for an option|--hosts node01,-oProxyCommand=id
		no host name|--hosts 'node01,a;id'
		not like|--hosts a,b --network 192.0.2.1
		overlaps|--hosts a,b --network 192.0.2.0/24 --network 192.0.0.0/8
		above 0|--hosts a,b --min-gbps NaN
		slurm or ssh|--hosts a,b --launcher pdsh
		does not go with|--hosts a,b --launcher slurm --rsh on
		not one command|--hosts a,b --rsh 'on; id'
		cannot run the remote shell|--hosts a,b --rsh no-such-rsh
		cannot write the report|--hosts a,b --html /no/such/folder/page
		two reports|--hosts a,b --json - --junit - >$tmp/both
		format 2|--hosts a,b --baseline $tmp/newer
		not the JSON|--hosts a,b --baseline /dev/zero
	END
}

"$@"
echo "ok - fabric: $*"
