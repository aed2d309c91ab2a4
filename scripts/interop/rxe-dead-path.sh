#!/usr/bin/env bash
# Ends on Soft-RoCE that send nothing notice a dead path.
# shellcheck source=scripts/interop/lib.sh
. "${0%/*}/lib.sh"
# shellcheck source=scripts/interop/dead-path.sh
. "${0%/*}/dead-path.sh"
dead_path roce0 rxe0
