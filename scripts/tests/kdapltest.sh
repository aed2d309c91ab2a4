#!/bin/sh
# kdapltest through its file: each test, several clients at once, a killed one, and the refusals.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
own_adapter >"$tmp/dat.conf"
start_daemon --dat-conf "$tmp/dat.conf"

kdapltest -T S -D own --background --name server
same "$(cat "$mnt/kdapltest")" "1 server server listening iwarp0 0 0 0 0 0 0 0 0 0"
has "$mnt/dat/objects" "^own device=iwarp0 pz=1 evd=5 ep=1 psp=1 "

kdapltest -T T -s "$ip" -D 0 -i 100 -V -P -r -t 2 -w 2 client RW 100 3 server RR client SR 256 -f server SR 256 -f --name=t
result_has t '"test":"transaction","role":"client","device":"iwarp0","adapter":"iwarp0a",.*"validate":true,.*"iterations":100,'
has "$mnt/sessions/t/log" "^Total RDMA Read  :       1.64 MB - "
kdapltest -T P -s "$ip" -i 100 -p 4 -m p RR 65536 2 --name p
has "$mnt/sessions/p/log" "^    Total Data Exchanged : 12.50 MB"
has "$mnt/sessions/p/log" "^raw: RR, 100, 65536, 2, 4\(, [0-9]*\.[0-9][0-9]\)\{6\}$"
result_has p '"read_bytes":26214400,"read_msgs":200},"latency_us":'
printf '# from a file\r\n-T P -s %s\r\n-i 5 RW # and no more\r\n' "$ip" >"$tmp/args"
kdapltest -f "$tmp/args"
if grep -E ' error| failed|Error|Warning|FAIL| bad ' "$tmp/log"; then fail "a pass looks like a failure"; fi

# A client that is killed fails its own session on the server, and no other.
kdapltest -T T -s "$ip" -i 2000000000 client SR server SR --background --name stays
krpingd kdapltest -T T -s "$ip" -i 2000000000 -t 2 client SR 99 server SR >"$tmp/out" &
await grep -q '"id":10,.*"iterations":[1-9]' "$mnt/results"
kill -9 $!
gives "reset" "$mnt/sessions/10/ctl" wait
kdapltest -T Q -s "$ip"
result_has stays '"state":"running"'
ctl stays stop
result_has stays '"state":"stopped"'
gives "reset" "$mnt/sessions/server/ctl" wait
result_has server '"clients":{"passed":4,"failed":2,"stopped":0}'
nothing_is_open

# A stop is prompt with many connections to a frozen server. A slow one would be abandoned, and fail.
krpingd kdapltest -T S -D own --dat-conf "$tmp/dat.conf" >/dev/null 2>&1 &
frozen=$! at_exit="kill -9 $!"
kdapltest -T T -s "$ip" -i 2000000000 -t 2 -w 80 client SR server SR --wait 60 --background --name wide
await result_shows wide '"iterations":[1-9]'
kill -STOP $frozen
ctl wide stop
kill -9 $frozen && at_exit=
result_has wide '"state":"stopped"'

for feature in hwconn endpoint pz mem connmgt queryinfo; do kdapltest -T F -D own -f "$feature"; done
kdapltest -T L -D own -m 20 -w 2 limit_ia limit_pz limit_evd limit_ep limit_rsp limit_psp limit_lmr limit_rpost --name limits
same "$(grep -c '^LimitTest: [A-Z]*s [a-z]*: 20$' "$mnt/sessions/limits/log")" 7
has "$mnt/sessions/limits/log" "(total posted: 32)"

refuses() {
	if (kdapltest "$3 --name last") 2>/dev/null; then fail "'$3' passed"; fi
	result_has last "\"errno\":\"$1\",\"error\":\".*$2"
	nothing_is_open
}
refuses ECONNREFUSED "is a server listening" "-T Q -s $ip --wait 0"
refuses ETIMEDOUT "no client came" "-T S -D own --wait 0.01"
refuses ENODEV "there is iwarp0a, .*own" "-T S -D ia0a"
refuses EOPNOTSUPP DAT_MODEL_NOT_SUPPORTED "-T T -s $ip -R HT client SR server SR"
refuses EAGAIN "limit of 512 connections" "-T T -s $ip -t 100 -w 100 client SR server SR"
refuses EINVAL "must start with -T" "-s $ip"
refuses EINVAL "needs -s HOST" "-T T client SR server SR"
refuses EINVAL "one client SR and one server SR" "-T T -s $ip client SR server RW"
refuses EINVAL "-f goes on a client SR" "-T T -s $ip client SR -f server SR"
refuses EINVAL "options come before the OPs" "-T T -s $ip client SR server SR -V"
refuses EINVAL "-p 0: give a number from 1" "-T P -s $ip -p 0 RW"
refuses EINVAL "unknown option -Q" "-T T -Q"
refuses EINVAL "absolute path" "-f args"
