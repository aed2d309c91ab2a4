#!/bin/sh
# Every command that streams its output stops when the reader of that output has left. The daemon keeps running.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
own_adapter >"$tmp/dat.conf"
export DAT_OVERRIDE="$tmp/dat.conf"

# Descriptor 5 is a pipe whose reader has already left.
mkfifo "$tmp/pipe"
exec 4<>"$tmp/pipe"
exec 5>"$tmp/pipe" 4<&-

# stops_after LINES STATUS ARG...: krpingd must end with STATUS once head has read LINES.
stops_after() {
	lines=$1 expected=$2
	shift 2
	{ krpingd "$@" 2>"$tmp/said" && echo 0 >"$tmp/status" || echo $? >"$tmp/status"; } | head -n "$lines" >"$tmp/out"
	same "$(cat "$tmp/status")" "$expected"
	same "$(wc -l <"$tmp/out")" "$lines"
}

krpingd --mount "$mnt" 2>&5 &
daemon=$!
await test -e "$mnt/krping"
krping "server,$at,persist,background"

# An endless test passes when it is stopped, and a test that had more to do is stopped.
for attach in "" "--attach=$mnt"; do
	stops_after 1 0 run ${attach:+"$attach"} "client,$at,verbose"
	same "$(cat "$tmp/said")" ""
	stops_after 1 130 run ${attach:+"$attach"} "client,$at,verbose,count=2000000000"
	exits 130 krpingd run ${attach:+"$attach"} --sweep "client,$at,rlat,count=10" >&5
	krpingd run ${attach:+"$attach"} --json "client,$at,verbose" >"$tmp/out" 2>&5
	exits 1 krpingd run ${attach:+"$attach"} --json "client,$at,count=1" >&5 2>"$tmp/said"
	has "$tmp/said" "cannot print the result"
done
stops_after 1 0 rping -c -a "$ip" -p 9999 -v

# A standing server stops at the line that it prints about a client.
krpingd run "server,addr=$ip,port=9998,persist" >&5 2>&5 &
(krping "client,addr=$ip,port=9998,count=1,wait=60") 2>/dev/null || true
wait $! || same $? 130

krpingd perftest write_bw -R --source_ip "$ip" --persist >&5 2>&5 &
krpingd perftest write_bw -R "$ip" --wait 5 >/dev/null 2>&1 || true
wait $! || same $? 130

krpingd perftest write_bw -R --source_ip "$ip" --run_infinitely -D 1 >/dev/null 2>&1 &
krpingd perftest write_bw -R "$ip" --wait 60 --run_infinitely -D 1 >&5 2>/dev/null || same $? 130
wait $! || true

kdapltest -T S -D own --background
exits 130 krpingd kdapltest -T T -s "$ip" -i 2000000000 -d client SR server SR >&5 2>/dev/null
dtest -P own -b 64 -B 2000000000 --background
exits 130 krpingd dtest -h "$ip" -b 64 -B 2000000000 >&5 2>/dev/null

exits 0 krpingd doctor --listen --port 9996 "$ip" >&5

# fabric stops at its first line of progress, and its report says so. These stand-ins for Slurm start no agent.
mkdir "$tmp/slurm"
printf '#!/bin/sh\nexec cat >/dev/null\n' >"$tmp/slurm/srun"
printf '#!/bin/sh\n' >"$tmp/slurm/sinfo"
chmod +x "$tmp/slurm/srun" "$tmp/slurm/sinfo"
SLURM_JOB_ID=1 PATH=$tmp/slurm:$PATH krpingd fabric --launcher slurm --hosts a,b --json "$tmp/report" 2>&5 || same $? 3
has "$tmp/report" "nobody reads the output"

# The daemon has outlived the reader of its log.
krping "client,$at,count=1"
