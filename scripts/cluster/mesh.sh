#!/usr/bin/env bash
# The mesh among real nodes: with real Prometheus and the example rules, with sources that change or break, and beside the other commands.
# shellcheck disable=SC2317
# shellcheck source=scripts/cluster/lib.sh
. "${0%/*}/lib.sh"
if [[ ! ${CLUSTER_DIR:-} ]]; then
	echo alerts | each_in_a_cluster 9 &
	printf '%s\n' 'causes '{roce0,iwarp0}' '{4,6} sources names beside files | AT_ONCE=3 each_in_a_cluster 3 || status=$?
	echo new_flows | each_in_a_cluster 4 || status=$?
	wait $! || status=$?
	exit "${status:-0}"
fi
examples=${0%/*}/../examples

# start N FLAG...
start() {
	on "node0$1" exec krpingd serve --no-mount --metrics-addr :9791 --log-file "$tmp/log$1" "${@:2}" &
	pids[$1]=$!
	await shows "node0$1" '^krpingd_mesh_hosts '
}
failed_with() { scrape "node0$1" | grep "^krpingd_mesh_failures_total{cause=\"$2\",.*peer=\"$3\"} [1-9]" >/dev/null; }
failures() { scrape "node0$1" | awk '/^krpingd_mesh_failures_total/ { n += $2 } END { print n }'; }

query() { curl -sf --noproxy '*' --data-urlencode "query=$1" http://127.0.0.1:9090/api/v1/query | jq -r "${2:-.data.result[0].value[1]}"; }
is() { [[ $(query "$1" "${3:-}") == "$2" ]]; }
# The alerts that have fired at any time.
fired() { query 'max_over_time(ALERTS{alertstate="firing"}[1h])' '[.data.result[].metric | .alertname + " " + .peer] | sort | join(",")'; }

alerts() {
	send_single_packets
	echo "${net}[1-8]" >"$tmp/hosts"
	for n in {1..8}; do start "$n" --device roce0 --mesh "$tmp/hosts" --mesh-bandwidth 5; done
	cat >"$tmp/prometheus.yml" <<-END
		global: {scrape_interval: 2s}
		rule_files: [$(realpath "$examples/alerts.yml")]
		scrape_configs: [{job_name: krpingd, static_configs: [{targets: [$(printf 'node0%d:9791,' {1..9})]}]}]
	END
	prometheus --config.file "$tmp/prometheus.yml" --storage.tsdb.path "$tmp/tsdb" --web.listen-address 127.0.0.1:9090 2>"$tmp/prometheus" &
	at_exit='((status == 0)) || query ALERTS ".data.result[].metric | tojson" >&2'
	await is 'sum(krpingd_mesh_up)' 56
	scrape node01 | promtool check metrics
	before=$(failures 1)

	start 9 --device roce0 --mesh "$tmp/hosts"
	echo "${net}9" >>"$tmp/hosts"
	await is 'sum(krpingd_mesh_up)' 72
	echo "${net}[1-8]" >"$tmp/hosts"
	await is "count(krpingd_mesh_up{peer=\"${net}9\"})" null
	kill "${pids[9]}"
	same "$(failures 1)" "$before"

	began=$SECONDS
	ip link set node04 mtu 1500
	await is 'count(ALERTS{alertstate="firing"})' 1
	took=$((SECONDS - began))
	((took < 120)) || fail "the alert took $took s"
	failed_with 1 mtu_black_hole "${net}4"
	ip link set node04 mtu 9000
	await is 'sum(krpingd_mesh_up)' 56
	await is 'count(ALERTS{alertname!="RDMAHostSlow"})' null # a node that is alone on a busy core can be pending as slow
	same "$(fired)" "RDMAHostUnreachable ${net}4"

	# shellcheck disable=SC2016
	jq -r '.panels[].targets[].expr | sub("\\$__rate_interval"; "1m")' "$examples/dashboard.json" | while read -r expr; do
		series=$(query "$expr" '.data.result | length') || fail "Prometheus refuses $expr"
		[[ $series -gt 0 || $expr == *port_errors* ]] || fail "$expr gives nothing" # which only a NIC has
		[[ $expr != *"by (node, peer"* || $series -ge 56 ]] || fail "the matrix of $expr has $series cells"
	done
	case_name+=" (it fired after $took s)"
}

# One node drops the connection manager's packets. The standing probes stay up, so only the new flows can show the fault.
new_flows() {
	echo "${net}[1-4]" >"$tmp/hosts"
	start_prometheus {1..4}
	for n in {1..4}; do start "$n" --device roce0 --mesh "$tmp/hosts" --mesh-interval 0.02; done
	for n in {1..4}; do await has_up "$n" 3; done
	rule node04 "udp dport 4791 @th,64,8 0x64 drop"
	await is 'ALERTS{alertname="RDMAHostFlowsFail"}' node04 '[.data.result[].metric.host] | join(",")'
}

causes() {
	use_family "$2"
	on node03 "ip addr flush dev eth0 scope global; $(add_address 3 eth0)"
	send_single_packets
	printf "$net%s\n" 1 2 3 >"$tmp/hosts"
	for n in 1 2; do start $n --device "$1" --mesh "$tmp/hosts" --mesh-interval 0.2; done
	shows node01 '^krpingd_mesh_up{' 2
	shows node01 "^krpingd_mesh_self_info{peer=\"${net}1\"} 1"
	await has_up 1 1
	await failed_with 1 no_listener "${net}3"
	shows node01 "_bandwidth_bytes_per_second{" 0
	shows node01 '^krpingd_mesh_retransmits_total{' "$([[ $1 == roce0 ]] && echo 2 || echo 0)"
	ip link set node02 mtu 4000
	await failed_with 1 mtu_black_hole "${net}2"
	on node01 krpingd status >"$tmp/status"
	has "$tmp/status" "^${net}2  *$1 .* mtu_black_hole: "
	# The outage ends while the probe is sending its Read again. Those packets belong to the outage, and must not count as loss.
	rule node01 "udp length gt 4000 meter flows { udp sport quota until 10000 bytes } drop"
	ip link set node02 mtu 9000
	await has_up 1 1
	shows node01 '^krpingd_mesh_retransmits_total{.*} \([2-9]\|..\)' 0
	on node01 nft delete table inet fault
	kill "${pids[2]}"
	await failed_with 1 disconnected "${net}2"
	shows node01 '^krpingd_mesh_port_up{.*interface="eth0"} 1'
	ip link set node01 down
	await shows node01 '^krpingd_mesh_port_up{.*interface="eth0"} 0'
}

sources() {
	good=$'# the lab\r\n'"${net}1"$'\r\n'"${net}2"$'\r\n'"${net}33"$'\r\n'
	echo -n "$good" >"$tmp/hosts"
	for n in 2 1; do start $n --device roce0 --mesh "$tmp/hosts"; done
	await has_up 1 1
	while IFS='|' read -r text reason; do
		if [[ $text == none ]]; then rm "$tmp/hosts"; else printf %b "$text" >"$tmp/hosts"; fi
		await shows node01 '^krpingd_mesh_source_ok 0'
		await grep -q "keeping the last good list, of 3 hosts: .*$reason" "$tmp/log1"
		shows node01 '^krpingd_mesh_up{' 2
		echo -n "$good" >"$tmp/hosts"
		await shows node01 '^krpingd_mesh_source_ok 1'
	done <<-END
		none|no such file
		|names no host
		${net}1\n${net}9\n${net}2\n${net}3|half written
		${net}1\nnode02"}\n|hosts:2: .* no host name
	END
	shows node01 "^krpingd_mesh_failures_total{.*peer=\"${net}2\"} 0" 8
	exits 1 krpingd serve --no-mount --mesh "$tmp/absent" 2>"$tmp/said"
	has "$tmp/said" "cannot use --mesh: .*no such file"
	exits 1 on node01 krpingd serve --no-mount --device roce0 --mesh "$tmp/hosts" 2>"$tmp/said"
	has "$tmp/said" "mesh-port sets its port"
	exits 2 krpingd serve --mesh-port 1 2>"$tmp/said"
}

# Each name has its management address first.
names() {
	for n in 1 2 3; do echo "$net$n node0$n"; done >>/etc/hosts
	echo 'node[01-03],ghost' >"$tmp/hosts"
	for n in 1 2 3; do start $n --device roce0 --mesh "$tmp/hosts" --network "${net}0/24" --mesh-port 7000; done
	for n in 1 2 3; do await has_up $n 2; done
	shows node01 '^krpingd_mesh_up{device="roce0",peer="\(node02\|node03\|ghost\)"}' 3
	await failed_with 1 no_address ghost
	on node01 krpingd status >"$tmp/status"
	has "$tmp/status" "^node03  *roce0  *${net}3 .* up$"
	has "$tmp/status" "^roce0 sends by eth0 to 2 peers$"
	has "$tmp/status" "listening, [2-6] clients  *roce0  *0.0.0.0:7000"
}

# The daemon holds the port of roce0, and the commands work through it: as root and as a member of its group, and as nobody else.
beside() {
	echo "${net}[1-3]" >"$tmp/hosts"
	chmod 755 "$tmp"
	{ grep -v ^krpingd: /etc/passwd && echo krpingd:x:64242:64242::/:/bin/false; } >"$tmp/passwd"
	mount --bind "$tmp/passwd" /etc/passwd # Other users trust only a daemon of root or of this account.
	for n in 1 2 3; do start $n --device roce0 --mesh "$tmp/hosts" --user krpingd --group 4242; done
	for n in 1 2 3; do await has_up $n 2; done
	before=$(failures 1)
	exits 1 on node01 krpingd run "client,dev=roce0,addr=${net}2,port=9999" 2>"$tmp/said"
	has "$tmp/said" "EADDRINUSE: .* --attach"
	start_listener
	finds none --device roce0 "${net}2"
	holds 'any(.checks[]; startswith("RDMA: 64 of 64"))'
	finds software_only+software_only "${net}2" # The daemon's --device is not the user's choice.
	fabric_finds software_only:node01,node02,node03 krpingd fabric --hosts "$CLUSTER_NODES" --rsh on --network "${net}0/24"
	kill $!
	await on node02 '! ss -Hltn | grep -q :9997'
	# shellcheck disable=SC2016
	as() { printf '#!/bin/sh\nnode=$1; shift; exec on "$node" setpriv --reuid 70000 --regid 70000 %s "$@"\n' "$1" >"$tmp/as" && chmod +x "$tmp/as"; }
	as --clear-groups # This user cannot use the daemon, which has the port.
	exits 3 "$tmp/as" node01 krpingd doctor --json --device roce0 "${net}2" >"$tmp/report" 2>"$tmp/said"
	holds '[.findings[] | .hosts, (.text | test("port 4791"))] == [["node01"], true]'
	as "--groups 4242"
	fabric_finds none krpingd fabric --hosts "$CLUSTER_NODES" --rsh "$tmp/as" --device roce0 --network "${net}0/24"
	holds '.pairs | length == 6 and all(.state == "passed")'
	same "$(failures 1)" "$before"
	as --clear-groups
	exits 1 "$tmp/as" node01 krpingd status 2>"$tmp/said"
	has "$tmp/said" "members of group 4242"
	rule node03 "udp dport 4791 drop"
	fabric_finds blocked:node03 krpingd fabric --hosts "$CLUSTER_NODES" --rsh on --device roce0 --network "${net}0/24"
}

# The files mesh, doctor and fabric, on a daemon that holds the port of roce0.
files() {
	echo "${net}[1-3]" >"$tmp/hosts"
	start 2 --device roce0 --mesh "$tmp/hosts"
	on node01 exec krpingd serve --mount "$mnt" --log-file "$tmp/log" --device roce0 --mesh "$tmp/hosts" &
	daemon=$! mnt=/proc/$!/root$mnt # Each node has its own mounts.
	await grep -qs "^${net}2 device=roce0 state=up addr=${net}2 latency_us=[0-9.]*$" "$mnt/mesh"
	await grep -q "^${net}3 device=roce0 state=down .*cause=no_listener error=" "$mnt/mesh"
	krpingd status --mount "$mnt" --json >"$tmp/report" # This shell is in another network namespace.
	holds '.mesh | .hosts == 3 and [.probes[] | [.up, .cause]] == [[true, null], [false, "no_listener"]]'
	krpingd run --attach "$mnt" --json "client,addr=${net}2,port=9999,count=3" >"$tmp/report"
	holds ".state == \"passed\" and (.local | startswith(\"${net}1:\"))"

	# The mesh's server comes back, and answers its watcher again.
	await has_up 2 1
	ctl 1 stop || true
	await failed_with 2 disconnected "${net}1"
	await has_up 2 1
	has "$mnt/results" '"id":1,.*"state":"\(passed\|stopped\)"'

	start_listener
	echo "--name link ${net}2" >"$mnt/doctor"
	holds "$mnt/sessions/link/result" '.state == "passed" and any(.report.checks[]; startswith("RDMA: 64 of 64"))'
	cluster="--hosts $CLUSTER_NODES --rsh on --network ${net}0/24 --json $tmp/report"
	echo "--name healthy $cluster" >"$mnt/fabric"
	holds '.pairs | length == 6 and all(.state == "passed")'
	holds "$mnt/sessions/healthy/result" '.report.pairs | length == 6'
	rule node03 "udp dport 4791 drop"
	gives "Remote I/O error" "$mnt/fabric" "--name faulty $cluster"
	holds "$mnt/sessions/faulty/result" '.errno == "EREMOTEIO" and [.report.findings[] | .cause, .hosts] == ["blocked", ["node03"]]'
	has "$mnt/sessions/faulty/log" "error blocked: node03"
}

"$@"
echo "ok - mesh: $case_name"
