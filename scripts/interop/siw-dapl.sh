#!/usr/bin/env bash
# Real dapltest and dtest on Soft-iWARP pass against iwarp0a out here, and siw0a in the guest.
# shellcheck source=scripts/interop/lib.sh
. "${0%/*}/lib.sh"
ours=$LAB_HOST
# shellcheck source=scripts/interop/dapl.sh
. "${0%/*}/dapl.sh"
start_daemon
against_real_dapl iwarp0
guest_runs dapl siw0
