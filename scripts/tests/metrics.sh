#!/bin/sh
# Prometheus watches a standing probe fail and recover, and the labels stay bounded.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
need prometheus
need promtool
exits 1 krpingd --mount "$mnt" --metrics-addr 9791 2>"$tmp/said"
has "$tmp/said" "HOST:PORT"
start_daemon --metrics-addr "$ip:9791" --max-metric-names 3
metric_is() { grep -qxF "krpingd_$1 $2" "$mnt/metrics"; }
metric() { metric_is "$@" || fail "$1 is not $2: $(grep -F "$1" "$mnt/metrics")"; }

krping "server,$at,persist,background,name=standing"
for _ in 1 2; do krping "client,$at,count=10,size=100,name=again"; done
metric 'sessions_live{device="iwarp0",state="listening",tool="krping"}' 1
await metric_is 'sessions_total{device="iwarp0",outcome="passed",tool="krping"}' 4
metric 'bytes_total{device="iwarp0",op="read",tool="krping"}' 2000
metric 'session_latency_seconds_count{name="again"}' 20
echo clear >"$mnt/results"
metric 'session_iterations_total{name="again"}' 20

cat >"$tmp/prometheus.yml" <<YAML
scrape_configs: [{job_name: krpingd, scrape_interval: 200ms, static_configs: [{targets: ["$ip:9791"]}]}]
YAML
prometheus --config.file "$tmp/prometheus.yml" --storage.tsdb.path "$tmp/tsdb" --web.listen-address "$ip:9090" 2>"$tmp/prometheus" &
at_exit="kill $! && wait $!"
prometheus_has() { promtool query instant "http://$ip:9090" "$1" 2>/dev/null | grep -q '=>'; }

krping "client,addr=$ip,port=1,dev=roce0,interval=0.01,wait=0,retry,background,name=rack7"
await prometheus_has 'krpingd_session_failures_total{name="rack7"} > 0 and krpingd_session_up == 0'
krping "client,$at,count=1,name=rack7"
metric 'session_up{name="rack7"}' 0
krping "server,addr=$ip,port=1,dev=roce0,background"
await prometheus_has 'histogram_quantile(0.5, rate(krpingd_session_latency_seconds_bucket{name="rack7"}[1m])) > 0 and krpingd_session_up == 1'
await prometheus_has 'krpingd_transport_total{device="roce0",counter="packets_sent"} > 0'
await prometheus_has 'process_open_fds'
promtool check metrics <"$mnt/metrics"
promtool check rules "${0%/*}/../examples/alerts.yml" >/dev/null

# The name that has ended makes room. Once all are live, a new one gets no series.
krping "server,addr=$ip,port=2,background,name=third"
krping "server,addr=$ip,port=3,background,name=fourth"
for name in '"again"' fourth; do lacks "$mnt/metrics" "$name"; done
metric sessions_without_series_total 1
