#!/bin/sh
# The flags do what they say, and a wrong one starts nothing.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
for flags in "--nonsense" "--log-format xml" "serve extra" "sevre"; do
	# shellcheck disable=SC2086
	exits 2 krpingd --mount "$mnt" $flags 2>"$tmp/said"
	has "$tmp/said" "--help"
done
exits 1 krpingd --mount "$mnt" --detach --device mlx5_9 2>"$tmp/said"
has "$tmp/said" 'no device "mlx5_9"; there is .*iwarp0'
exits 1 env KRPINGD_DEVICE=mlx5_9 krpingd serve --mount "$mnt" 2>/dev/null
exits 1 krpingd --mount "$mnt" --log-file "$tmp/no/log" 2>"$tmp/said"
has "$tmp/said" "cannot open the log file"
[ ! -e "$mnt" ] || fail "a refused start left a mount point"

start_daemon --log-format json --debug --device iwarp0
same "$(cat "$mnt/debug")" 1
refused ETIMEDOUT "" "server,$at,wait=0.01"
has "$mnt/kmsg" '^rdma_listen$'
has "$tmp/log" '^{"level":"debug","time":"[-0-9T:.]*Z","session":1,"message":"rdma_listen"}$'

echo 0 >"$mnt/debug"
if (echo 2 >"$mnt/debug") 2>/dev/null; then fail "debug took 2"; fi
same "$(cat "$mnt/debug")" 0
refused ETIMEDOUT "" "server,$at,wait=0.01"
same "$(grep -c rdma_listen "$mnt/kmsg")" 1
refused ETIMEDOUT "" "server,$at,wait=0.01,debug"
same "$(grep -c rdma_listen "$mnt/kmsg")" 2

exits 2 krpingd help nosuch 2>"$tmp/said"
has "$tmp/said" 'there is no command "nosuch"'
krpingd help run >/dev/null
