# shellcheck shell=bash
# Compares the goroutines, descriptors and heap of the daemon at $mnt with what they were.
# shellcheck disable=SC2154

usage() { echo clear >"$mnt/results" && test -d "$mnt/sessions" && cat "$mnt/.usage"; }
note_usage() { read -r -a before <<<"$(usage)"; }

# Tables keep the size that they have had, and the runtime keeps some for each goroutine that there has been.
holds_no_more() { ((after[0] <= before[0] && after[1] <= before[1] && after[2] <= before[2] + (4 << 20))); }

has_not_leaked() {
	for _ in {1..40}; do
		sleep 1
		read -r -a after <<<"$(usage)"
		holds_no_more && break
	done
	echo "goroutines ${before[0]} -> ${after[0]}, descriptors ${before[1]} -> ${after[1]}, heap $((before[2] >> 10)) -> $((after[2] >> 10)) KiB"
	holds_no_more || fail "the daemon holds more than it did"
}
