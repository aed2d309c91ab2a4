#!/bin/sh
# A script that calls ib_write_bw and its kin runs unchanged, on the software device that the environment names, and gets no line that it does not expect.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
need jq
for test in write_bw send_lat; do ln -s "$(command -v krpingd)" "$tmp/ib_$test"; done
cd "$tmp"
export KRPINGD_DEVICE=roce0

# The client comes first, and waits for its server.
./ib_write_bw "$ip" -n 100 --report_gbit --wait 60 --out_json >client 2>&1 &
./ib_write_bw --source_ip "$ip" -n 100 --report_gbit >server 2>&1
wait $!
same "$(wc -l <client) $(wc -l <server)" "24 27"
same "$(grep 65536 client | awk '{ print NF, $2, ($4 > 0) }')" "5 100 1"
same "$(grep 65536 server)" "$(grep 65536 client)"
has client "Device         : roce0"
same "$(jq .results.n_iterations perftest_out.json)" 100

./ib_send_lat --source_ip "$ip" -R -d iwarp0 --output=latency >server 2>&1 &
./ib_send_lat "$ip" -R -d iwarp0 --wait 60 --json >result 2>client
holds result '.test == "send_lat" and .latency_us.p99 > 0'
wait $!
same "$(grep -cx '[0-9]*\.[0-9]\{6\}' server) $(wc -l <server)" "1 1"

exits 1 ./ib_write_bw "$ip" --wait 0 2>said
has said "^Couldn't connect to $ip:18515$"
exits 1 ./ib_write_bw -V >said
has said "^Version: 6.29$"
exits 1 ./ib_write_bw --use_cuda=0 2>said
has said "use_cuda.*GPU"

start_daemon
echo "read_lat --source_ip $ip -e --persist --background --name server" >"$mnt/perftest"
has "$mnt/perftest" " server read_lat listening roce0 "
echo "read_lat $ip -e --name client" >"$mnt/perftest"
result_has client '"tool":"perftest".*"iterations":1000,.*"latency_us"'
has "$mnt/metrics" '^krpingd_session_latency_seconds_count{name="client"} 999'
ctl server stop
