#!/usr/bin/env bash
# krpingd's perftest against Debian's on Soft-iWARP, from iwarp0 and from that device itself.
# shellcheck source=scripts/interop/lib.sh
. "${0%/*}/lib.sh"
# shellcheck source=scripts/interop/perftest.sh
. "${0%/*}/perftest.sh"
for device in iwarp0 siw0; do against_real_perftest "$device" "$iwarp_lines"; done
