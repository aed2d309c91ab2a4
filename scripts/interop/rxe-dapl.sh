#!/usr/bin/env bash
# Real dapltest and dtest on Soft-RoCE pass against rxe0a in the guest.
# shellcheck source=scripts/interop/lib.sh
. "${0%/*}/lib.sh"
guest_runs dapl rxe0
