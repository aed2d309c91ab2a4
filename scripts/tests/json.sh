#!/bin/sh
# results is valid JSON, one object a line, whatever bytes a command has.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
need jq
start_daemon
for byte in $(seq 0 255); do
	# shellcheck disable=SC2059
	(printf "x\\$(printf %o "$byte")\",\"state\":\"passed\\n" >"$mnt/krping") 2>/dev/null || true
done
same "$(jq -r .state "$mnt/results" | sort -u)" failed
same "$(jq -s length "$mnt/results")" "$(wc -l <"$mnt/results")"
same "$(jq -r 'select(.id == 28).command' "$mnt/results" | head -n 1 | cut -c 1-3)" 'x\x'
