#!/usr/bin/env bash
# krpingd's perftest against Debian's on Soft-RoCE, from roce0 and from that device itself.
# shellcheck source=scripts/interop/lib.sh
. "${0%/*}/lib.sh"
# shellcheck source=scripts/interop/perftest.sh
. "${0%/*}/perftest.sh"
for device in roce0 rxe0; do against_real_perftest "$device" "$by_hand_lines"; done
