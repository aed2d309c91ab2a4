#!/bin/sh
# krpingd run needs no mount, and its status is the verdict.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
krpingd run --json "server,$at" >"$tmp/server" 2>/dev/null &
krpingd run "client,$at,wait=60" count=3 verbose >"$tmp/client"
wait $!
same "$(grep -c '^krping: ping data: ' "$tmp/client")" 3
has "$tmp/client" "^--- $ip:9999 ping statistics (iwarp0) ---$"
has "$tmp/client" '^3 pings of 64 bytes in '
same "$(wc -l <"$tmp/server")" 1
has "$tmp/server" '^{"id":1,.*"state":"passed".*"iterations":3,'

exits 2 krpingd run 2>/dev/null
exits 2 krpingd completion nosuch 2>/dev/null
exits 2 krpingd run "server,$at,background" 2>"$tmp/said"
has "$tmp/said" "use the shell's &"
exits 1 krpingd run --device mlx5_9 "server,$at" 2>/dev/null
exits 1 krpingd run --debug "server,$at,wait=0.01" >"$tmp/trace" 2>/dev/null
has "$tmp/trace" '^rdma_listen$'

krpingd devices >"$tmp/devices"
has "$tmp/devices" '^iwarp0 '
krpingd run --help >"$tmp/help"
has "$tmp/help" '^  txdepth=N, tx-depth=N$'
