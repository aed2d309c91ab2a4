#!/bin/sh
# dtest through its file, on the command line, and through a link with its name.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
own_adapter >"$tmp/dat.conf"
export DAT_OVERRIDE="$tmp/dat.conf"
start_daemon

for args in "-b 2000000 -B 3" "-b 1 -B 1" "-b 64 -B 300 -S 200 -w" "-b 64 -B 20 -u -p" "-b 64 -B 20 -c -t" "-W -B 300" "-D -i 1 -b 7 -B 257 -S 5"; do
	dtest -P own "$args" --background --name server
	dtest -h "$ip" "$args" --name client
	ctl server wait
	for end in server client; do has "$mnt/sessions/$end/log" "^$daemon: DAPL Test Complete. PASSED$"; done
	nothing_is_open
done
same "$(sed -n 's/.*PingPong: (257 x \([0-9]*\)).*/\1/p' "$mnt/sessions/client/log" | xargs)" "1 2 3 3 4 4 5 4 5 6 5 6 7 6 7"
if grep -E ' error| failed' "$tmp/log"; then fail "a pass looks like a failure"; fi

dtest -P own -b 64 --background --name server
gives "Protocol error" "$mnt/dtest" "-h $ip -b 65"
gives "Protocol error" "$mnt/sessions/server/ctl" wait
result_has server "buffer has 65 bytes and this one has 64: give both ends the same -b"
gives "Invalid argument" "$mnt/dtest" "-a"
nothing_is_open

# The 2006 trace, with this run's counts. The file has each line the first time that it comes.
ln -s "$(command -v krpingd)" "$tmp/dtest"
"$tmp/dtest" -l own -v -b 32 -B 2 >"$tmp/server" &
"$tmp/dtest" -v -b 32 -B 2 -h "$ip" --wait 60 >"$tmp/client"
wait $!
has "$tmp/server" "^$! DAPL_PROVIDER is own$"
same "$(grep -c 'SERVER: SND buffer 0x[0-9a-f]* contains: 0xffffffaa len=32$' "$tmp/server")" 100
sed -E '/^dtest: /d; s/^[0-9]+:? //; s/ +/ /g; s/(0x|ctx=|va=)[0-9a-f]{3,}/\1A/g; s/[0-9]+\.[0-9]{2} usec/T usec/g' "$tmp/client" |
	sed "s/$ip/HOST/" | awk '!seen[$0]++' | diff "${0%/*}/dtest-2006.txt" -

exits 2 krpingd dtest --background
exits 1 krpingd --device iwarp0 dtest -h "$ip" --wait=0 --json >"$tmp/result"
has "$tmp/result" '^{"id":1,"tool":"dtest",.*"errno":"ECONNREFUSED"'
krpingd dtest --help | grep -q -e '-B COUNT'

# What DAPL's dtest_suite.sh looks for: one line about the data check, and one that says that the server is ready.
same "$(krpingd dtest -U | grep -c 'validate data')" 1
dtest -P own -b 64 --background --name server
same "$(grep -c waiting "$mnt/sessions/server/log")" 1
dtest -h "$ip" -b 64
ctl server wait
same "$(grep -c waiting "$mnt/sessions/server/log")" 2

ln -s "$(command -v krpingd)" "$tmp/dapltest"
"$tmp/dapltest" -T F -f pz | grep -q 'Result: PASS'
