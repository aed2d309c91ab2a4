#!/usr/bin/env bash
# Ends on Soft-iWARP that send nothing notice a dead path.
# shellcheck source=scripts/interop/lib.sh
. "${0%/*}/lib.sh"
# shellcheck source=scripts/interop/dead-path.sh
. "${0%/*}/dead-path.sh"
dead_path iwarp0 siw0
