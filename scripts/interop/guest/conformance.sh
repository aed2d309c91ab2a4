#!/usr/bin/env bash
# verbstest passes, and the ping loop allocates nothing.
# shellcheck source=scripts/interop/guest/lib.sh
. "${0%/*}/lib.sh"
ibverbs.test -test.v >"$tmp/out" || { grep -vE '=== RUN|--- (PASS|SKIP)|lacks' "$tmp/out" && fail verbstest; }
echo "ok - verbstest on $device: $(grep -c -e '--- PASS' "$tmp/out") passed, and these skipped:"
sed -n 's/^ *verbstest.go:[0-9]*: /       /p' "$tmp/out" | sort | uniq -c
krping.test -test.run TestGuest -test.v >"$tmp/out" || { cat "$tmp/out" && fail allocations; }
echo "ok - on $device:$(sed -n 's/.*_test.go:[0-9]*://p' "$tmp/out")"
