#!/bin/sh
# The members of --group run tests, with none of the daemon's rights and no hold on another's session.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
need root
need setpriv
chmod 755 "$tmp"
own_adapter >"$tmp/dat.conf"
exits 1 krpingd --mount "$mnt" --group no-such-group 2>"$tmp/said"
has "$tmp/said" "cannot use --group"
echo "server,addr=$ip,port=9998,persist,name=standing" >"$tmp/start"
start_daemon --start "$tmp/start" --group 4321 --dat-conf "$tmp/dat.conf"

as() {
	user=$1
	shift
	/usr/bin/setpriv --reuid "$user" --regid "$user" --groups "${groups:-4321}" env LC_ALL=C PATH=/usr/bin:/bin "$@"
}
writes() { echo "$3" | as "$1" dd of="$mnt/$2" 2>"$tmp/said"; }
denied() {
	if writes "$@"; then fail "user $1 wrote '$3' to $2"; fi
	has "$tmp/said" "Permission denied"
}

(groups=99 && exits 1 as 1003 cat "$mnt/results" 2>/dev/null)
writes 1001 krping "server,$at,persist,background,name=theirs"
writes 1002 krping "client,$at,count=3,name=mine"
as 1002 cat "$mnt/sessions/mine/result" >"$tmp/result"
has "$tmp/result" '"uid":1002,.*"state":"passed"'

denied 1002 sessions/theirs/ctl stop
result_has theirs '"uid":1001,.*"state":"listening"'
denied 1002 debug 1
denied 1002 dat/registry "remove own"
denied 1002 .exec/kmsg "a forged line"
if [ "$(cat /proc/sys/net/ipv4/ip_unprivileged_port_start)" -gt 80 ]; then
	denied 1002 krping "server,addr=$ip,port=80"
	denied 1002 doctor "--listen --port 80 $ip"
	denied 1002 kdapltest "-T S -D own -n 80"
	denied 1002 perftest "write_bw -R -p 80 --source_ip $ip"
	denied 1002 perftest "write_bw -d roce0 -p 80 --source_ip $ip"
fi
echo "secret" >"$tmp/private"
denied 1002 kdapltest "-f $tmp/private"
denied 1002 perftest "write_bw -R --out_json_file=$tmp/private"
denied 1002 fabric "--hosts a,b --rsh 'touch $tmp/ran'"
denied 1002 doctor "--rsh 'touch $tmp/ran' a"
denied 1002 fabric "--hosts @$tmp/private"
[ ! -e "$tmp/ran" ] || fail "a member ran a command as the daemon's user"
if grep secret "$tmp/log"; then fail "a member read the daemon's file"; fi

writes 1001 sessions/theirs/ctl stop
writes 1001 results clear
same "$(grep -c '"uid":1001' "$mnt/results" || true)" 0
result_has mine passed
writes 1001 krping "server,$at,persist,background,name=theirs"
ctl theirs stop

# Each user's names are separate, in the tree and in the metrics.
reads() { as "$1" cat "$mnt/sessions/$2/result" | sed 's/.*"uid":\([0-9]*\),.*"state":"\([a-z]*\)".*/\1 \2/'; }
always_reads() { for _ in $(seq 20); do same "$(reads "$1" same)" "$2"; done; }
writes 1002 krping "server,$at,persist,background,name=same"
exits 1 writes 1001 krping "client,addr=$ip,port=1,wait=0,name=same"
same "$(reads 1002 same)" "1002 listening"
writes 1002 krping "client,$at,count=7,name=same"
always_reads 1001 "1001 failed" &
always_reads 1002 "1002 passed"
wait $!
exits 1 writes 1001 sessions/same/ctl wait
writes 1002 sessions/same/ctl wait
[ ! -e "$mnt/sessions/same/result" ] || fail "root got one of two users' sessions"
ls -l "$mnt/sessions" >/dev/null
has "$mnt/metrics" '^krpingd_session_failures_total{name="same",uid="1001"} 1$'
has "$mnt/metrics" '^krpingd_session_failures_total{name="same",uid="1002"} 0$'
writes 1001 results clear
exits 1 as 1001 cat "$mnt/sessions/same/result" 2>/dev/null

# Everyone else still reads the session of the start file.
writes 1002 krping "client,$at,count=7,name=standing"
same "$(reads 0 standing), $(reads 1001 standing), $(reads 1002 standing)" "0 listening, 0 listening, 1002 passed"
has "$mnt/metrics" '^krpingd_session_iterations_total{name="standing"} 0$'
has "$mnt/metrics" '^krpingd_session_iterations_total{name="standing",uid="1002"} 7$'
has "$mnt/metrics" '^krpingd_session_latency_seconds_count{name="standing",uid="1002"} 7$'
