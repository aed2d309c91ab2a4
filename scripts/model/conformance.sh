#!/usr/bin/env bash
# verbstest passes, and the loops allocate nothing.
profiles="default mlx5 bnxt_re irdma cxgb4"
# shellcheck source=scripts/model/lib.sh
. "${0%/*}/lib.sh"
export LAB_GUEST=$nic
ibverbs.test >"$tmp/out" || fail "$(cat "$tmp/out")"
for package in krping kdapl; do "$package.test" -test.run TestGuest >"$tmp/out" || fail "$(cat "$tmp/out")"; done
