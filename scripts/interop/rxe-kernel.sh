#!/usr/bin/env bash
# The ibverbs provider on the guest's rxe0.
# shellcheck source=scripts/interop/lib.sh
. "${0%/*}/lib.sh"

for script in conformance pings refusals; do guest_runs "$script" rxe0; done
