#!/usr/bin/env bash
# The doctor does not cry wolf: RUNS checks of a healthy link give no error, half of them beside busy cores.
# shellcheck source=scripts/cluster/lib.sh
. "${0%/*}/lib.sh"
if [[ ! ${CLUSTER_DIR:-} ]]; then
	printf '%s\n' {idle,busy}' '{roce0,iwarp0}' '{4,6} | AT_ONCE=1 each_in_a_cluster
	exit
fi

use_family "$3"
start_listener --device "$2"
if [[ $1 == busy ]]; then # they end with the cluster
	for _ in $(seq $((2 * $(nproc)))); do timeout 600 sh -c 'while :; do :; done' & done
fi
for _ in $(seq $((${RUNS:-40} / 8))); do
	start=${EPOCHREALTIME/./}
	finds none --device "$2" "${net}2"
	echo $(((${EPOCHREALTIME/./} - start) / 1000))
done >"$tmp/times"
sort -n "$tmp/times" | awk -v name="$*" '{ v[NR] = $1 } END { printf "ok - %s: %d runs, median %d ms, longest %d ms\n", name, NR, v[int((NR + 1) / 2)], v[NR] }'
