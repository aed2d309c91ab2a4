# shellcheck shell=bash
# What the cluster tests add to the shell tests' library. node01 asks, and node02 answers.

# each_in_a_cluster: runs this script once for each line of its input, which gives it its arguments. Each
# has two nodes of its own, or what the function's arguments ask the lab for. They mostly wait, so several run at once.
# shellcheck disable=SC2120
each_in_a_cluster() {
	grep -E -e "${ONLY:-.}" | xargs -r -L 1 -P "${AT_ONCE:-10}" "${BASH_SOURCE[0]%/*}/../lab/cluster" run "${@:-2}" bash "$0"
}
[[ ${CLUSTER_DIR:-} ]] || return 0

# shellcheck source=scripts/tests/lib.sh
. "${BASH_SOURCE[0]%/*}/../tests/lib.sh"
set -o pipefail -o errtrace
# Many checks are plain commands, which would otherwise end the script without a word.
name_failed_command() {
	[[ $- == *e* && $BASH_SUBSHELL == 0 ]] || return 0
	echo "FAIL: ${0##*/} $case_name: \"$2\" gave status $1, by way of the lines ${BASH_LINENO[*]}" >&2
}
trap 'name_failed_command $? "$BASH_COMMAND"' ERR
unset KRPINGD_DEVICE

# use_family 4|6 gives the nodes addresses of that family alone.
use_family() {
	net=192.0.2. bits=24
	[[ $1 == 6 ]] || return 0
	net=2001:db8:: bits=64
	for n in 1 2; do on "node0$n" "ip addr flush dev eth0 scope global; $(add_address $n eth0)"; done
}
use_family 4
add_address() { echo "ip addr add $net$1/$bits dev $2 $([[ $bits == 24 ]] || echo nodad)"; }

# rule NODE RULE: for the packets that come to its eth0. Neighbour discovery passes, as ARP does.
rule() {
	on "$1" nft -f - <<<"table inet fault { chain in { type filter hook prerouting priority 0;
		icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept; iifname eth0 $2; }; }"
}

# A veth passes a run of packets as one, which no switch does.
send_single_packets() { for netns in /run/netns/*; do on "${netns##*/}" ip link set eth0 gso_max_segs 1; done; }

# shellcheck disable=SC2120
start_listener() {
	on node02 exec krpingd doctor --listen "$@" >"$tmp/listener" 2>&1 &
	await grep -qs listening "$tmp/listener"
}

case_name=$*

# finds CAUSES DOCTOR_ARG...: those causes and no other, with the status and the verdict that go with them.
finds() {
	local status=0
	on node01 krpingd doctor --json "${@:2}" >"$tmp/report" || status=$?
	holds "[.findings[].cause] | sort | join(\"+\") == \"${1#none}\""
	report_agrees_with "$status"
}

# power_off NODE: its processes end before its cable goes down, so they cannot report that.
power_off() {
	ip link set "m$1" down
	ip netns pids "$1" | xargs kill -9
	ip link set "$1" down
}

# A cluster has a list of processes of its own. Nobody there may have collected one that has ended.
nothing_is_left() { ps -eo stat=,comm= | awk '$1 !~ /^Z/ && $2 ~ /^(krpingd|srun|ssh)$/ { left = 1 } END { exit left }'; }

# shows NODE PATTERN [COUNT]: the node's daemon must answer, and COUNT lines of its metrics must match. The default is one line.
shows() { prints_lines "${3:-1}" "$2" scrape "$1"; }
# has_up N COUNT: so many of that node's probes are answered.
has_up() { shows "node0$1" '^krpingd_mesh_up.* 1$' "$2"; }

# paste_cure NODE: runs the first cure of the last report there.
paste_cure() { jq -r '.findings[0].cure' "$tmp/report" | sed 's/sudo //g' | on "$1" sh -e >/dev/null; }

# start_prometheus N...: scrapes those nodes. The example rules run each second here, and need not wait.
start_prometheus() {
	sed -E 's/^( *interval:).*/\1 1s/; s/^( *for:) (30s|1m|5m)/\1 2s/' "${0%/*}/../examples/alerts.yml" >"$tmp/alerts.yml"
	cat >"$tmp/prometheus.yml" <<-END
		global: {scrape_interval: 1s}
		rule_files: [$tmp/alerts.yml]
		scrape_configs: [{job_name: krpingd, static_configs: [{targets: [$(printf 'node0%d:9791,' "$@")]}]}]
	END
	prometheus --config.file "$tmp/prometheus.yml" --storage.tsdb.path "$tmp/tsdb" --web.listen-address 127.0.0.1:9090 2>"$tmp/prometheus" &
}
# firing_are LIST [IGNORED]: leaves the alerts in $tmp/report.
firing_are() {
	curl -sf --noproxy '*' http://127.0.0.1:9090/api/v1/alerts |
		jq --arg ignored "${2:-}" '[.data.alerts[] | select(.state == "firing" and .labels.alertname != $ignored)]' >"$tmp/report" &&
		[[ $(jq -r 'map(.labels | "\(.alertname) \(.host) \(.device) \(.severity)") | unique | join(",")' "$tmp/report") == "$1" ]]
}
