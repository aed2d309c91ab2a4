#!/usr/bin/env bash
# On a slow link with a deep queue, every tool passes, ends soon after its time, and shows no more than the link has carried.
# shellcheck disable=SC2119,SC2317
# shellcheck source=scripts/cluster/lib.sh
. "${0%/*}/lib.sh"

# The devices, the link's rate in Mb/s, the tool, and its arguments. Each test is for 2 seconds of traffic, or less.
table="\
iwarp0       10  perftest  write_bw -R -s 64
iwarp0       10  perftest  send_bw -R -s 64 -n 5000
roce0,iwarp0 20  perftest  write_bw -R -n 30 -q 2
roce0,iwarp0 20  perftest  send_bw -R -s 512K -n 5
roce0,iwarp0 100 perftest  write_bw -R -q 64 -D 2
roce0,iwarp0 100 perftest  write_bw -R -q 64 -s 2M -D 2
roce0,iwarp0 20  perftest  write_bw -R -q 256 -D 2 -e
roce0,iwarp0 20  perftest  write_bw -R -s 16 -q 4 -D 4
roce0,iwarp0 20  perftest  send_bw -R -q 32 -D 4
roce0,iwarp0 20  perftest  read_bw -R -q 64 -D 2 --reversed
roce0,iwarp0 20  perftest  write_bw -R -q 16 -D 2 --validate
iwarp0       20  perftest  write_bw -R -n 20 --validate
roce0        20  perftest  send_bw -c UD -n 100
roce0        20  perftest  send_bw -c UD -D 2
roce0,iwarp0 100 run       bw,size=64k,qps=64,duration=2
roce0,iwarp0 100 run       bw,size=4M,qps=64,duration=2
roce0,iwarp0 20  run       bw,size=64k,qps=256,duration=2,op=send
roce0,iwarp0 20  run       bw,size=64k,qps=64,duration=2,validate
roce0,iwarp0 2   run       bw,size=64k,duration=2,op=read,duplex
iwarp0       10  kdapltest -T T -i 100 server SR 1 client RW 4096 client SR 1
iwarp0       10  kdapltest -T T -i 100 client SR 4096 server SR 1
iwarp0       10  kdapltest -T T -i 2 server SR 1 client SR 1 client RW 200000"

if [[ ! ${CLUSTER_DIR:-} ]]; then
	while read -r devices rest; do
		for device in ${devices/,/ }; do echo "$device $rest"; done
	done <<<"$table" | AT_ONCE=${AT_ONCE:-3} each_in_a_cluster
	exit
fi
export KRPINGD_DEVICE=$1
mbps=$2 tool=$3
shift 3
send_single_packets
tc qdisc add dev node02 root tbf rate "${mbps}mbit" burst 10k limit 8m
if [[ $* == *duplex* ]]; then # The other direction is ten times as fast, and the result is the sum of both.
	tc qdisc add dev node01 root tbf rate "$((10 * mbps))mbit" burst 10k limit 8m
	mbps=$((11 * mbps))
fi

case $tool in
perftest) server=("$@" --report_gbits) client=("$@" --report_gbits 192.0.2.2 --wait 60) ;;
run) server=("server,addr=192.0.2.2,port=9999") client=("client,addr=192.0.2.2,port=9999,wait=60,$1") ;;
kdapltest) server=(-T S) client=("${@:1:2}" -s 192.0.2.2 --wait 60 "${@:3}") ;;
esac
on node02 exec krpingd "$tool" --json "${server[@]}" >"$tmp/server" 2>"$tmp/server.log" &
start=$SECONDS
on node01 krpingd "$tool" --json "${client[@]}" >"$tmp/client" 2>"$tmp/client.log" || fail "$case_name: $(cat "$tmp/client.log")"
((SECONDS - start <= 15)) || fail "$case_name took $((SECONDS - start)) s"
[[ $tool == kdapltest ]] && kill $!
wait $! || fail "$case_name: $(cat "$tmp/server.log")"

# The link's burst of 10 kB is a few percent of the shortest test.
most=$(jq -n "$mbps / 1000 * 1.15")
for end in client server; do
	[[ $tool:$end != kdapltest:server ]] || continue
	cp "$tmp/$end" "$tmp/report"
	holds ".gbps <= $most and (.gbps > $most / 20 or .iterations == 0)"
	row=$(awk '/#bytes/ { getline; print $4 } /^Total (Send|RDMA Write)/ { print $(NF - 1) * 8 / 1000 }' "$tmp/$end.log")
	for figure in $row; do holds "$figure <= $most"; done
	# A peak may cover a single message. With its burst, the link really does carry one message of 64 KiB 18.5% faster than its rate.
	read -r size peak <<<"$(awk '/#bytes/ { getline; print $1, $3 }' "$tmp/$end.log")"
	[[ ! $peak ]] || holds "$peak <= if $size == 65536 then $mbps / 1000 * 65536 / (65536 - 10240) else $most end"
done
echo "ok - $case_name: $(jq -s -c "map(.gbps * 1e5 / $mbps | round)" "$tmp"/{client,server})% of the link, in $((SECONDS - start)) s"
