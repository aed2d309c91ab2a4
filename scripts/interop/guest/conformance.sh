#!/usr/bin/env bash
# verbstest passes, and the ping loop allocates nothing.
# shellcheck source=scripts/interop/guest/lib.sh
. "${0%/*}/lib.sh"
go_tests_pass ibverbs.test
echo "ok - verbstest on $device: $(grep -c -e '--- PASS' "$tmp/out") passed, and these skipped:"
sed -n 's/^ *verbstest.go:[0-9]*: /       /p' "$tmp/out" | sort | uniq -c
go_tests_pass krping.test -test.run TestGuest
echo "ok - on $device:$(sed -n 's/.*_test.go:[0-9]*://p' "$tmp/out")"
