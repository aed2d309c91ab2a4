#!/bin/sh
# The benchmarks through the mount, the line that the module's awk scripts read, and a sweep.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
start_daemon

krping "server,$at,persist,background,name=standing"
for test in rlat wlat bw bw,duplex; do
	krping "client,$at,$test,count=500,size=4k,validate,name=client"
	same "$(awk '$2 == "delta" && $4 + $7 / 1e6 > 0 { print $9, $11 }' "$mnt/sessions/client/log")" "500 4096"
done
result_has client '"test":"bw",.*"write_bytes":2048000,"write_msgs":500,'
krping "client,$at,fr=3,count=500"
last_line_has " passed: "

# An endless one counts in the stats, and passes when a signal stops it.
krping "client,$at,rlat,name=endless" &
await grep -q '^[0-9]-iwarp0 16 1 16 1 0 0 [1-9][0-9]* [1-9]' "$mnt/krping"
kill $!
ctl endless wait
has "$mnt/sessions/endless/log" "^krping: rlat: [0-9]* of 64 bytes in .* round trip min/p50/p99/p99.9/max = "
if grep -E ' error| failed' "$tmp/log"; then fail "a pass looks like a failure"; fi

krpingd run --sweep "client,$at,wlat,size=100,count=10" >"$tmp/table"
same "$(awk '!/^#/ && NF == 10 && $2 == 10 && $3 > 0 { print $1 }' "$tmp/table" | xargs)" "1 2 4 8 16 32 64 100"
has "$tmp/table" '^#bytes  *#iterations  *t_min\[usec\] '
has "$tmp/table" ' BW\[MB/sec\] .* BW\[Gb/sec\]$'
awk '!/^#/ && ($8 * 8 - $10 * 1000 > 0.2 || $8 * 8 - $10 * 1000 < -0.2) { exit 1 }' "$tmp/table"
krpingd run "client,$at,bw,count=100" >"$tmp/said"
has "$tmp/said" '^[0-9.]* Gb/s, [0-9.]* million messages a second$'
has "$tmp/said" '^With 64 bytes this measures the message rate'
krpingd run "client,$at,bw,count=10,size=64KiB" >"$tmp/said"
if grep 'message rate' "$tmp/said"; then fail "a hint that is not called for"; fi
krpingd run --sweep --json "client,$at,bw,size=4" >"$tmp/lines"
same "$(sed 's/.*"size":\([0-9]*\),.*"iterations":\([0-9]*\),.*/\1:\2/' "$tmp/lines" | xargs)" "1:1000 2:1000 4:1000"
exits 2 krpingd run --sweep "server,$at"
exits 2 krpingd run --sweep "client,$at,bw,interval=1"
ctl standing stop
result_has standing '"state":"passed"'
exits 1 krpingd run --sweep "client,$at,bw,wait=0"
