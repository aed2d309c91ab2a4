#!/usr/bin/env bash
# verbstest passes, and the loops allocate nothing.
profiles="default mlx5 bnxt_re irdma cxgb4"
# shellcheck source=scripts/model/lib.sh
. "${0%/*}/lib.sh"
export LAB_GUEST=$nic
go_tests_pass ibverbs.test
for package in krping kdapl; do go_tests_pass "$package.test" -test.run TestGuest; done
