#!/usr/bin/env bash
# krpingd's rping, on iwarp0 and on siw0, stands in for the real one.
# shellcheck source=scripts/interop/lib.sh
. "${0%/*}/lib.sh"
# shellcheck source=scripts/interop/rping.sh
. "${0%/*}/rping.sh"
against_real_rping iwarp0 siw0
