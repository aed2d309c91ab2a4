#!/usr/bin/env bash
# krpingd's rping, on roce0 and on rxe0, stands in for the real one.
# shellcheck source=scripts/interop/lib.sh
. "${0%/*}/lib.sh"
# shellcheck source=scripts/interop/rping.sh
. "${0%/*}/rping.sh"
against_real_rping roce0 rxe0
