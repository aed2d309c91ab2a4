#!/bin/sh
# The classic failures of docs/guides/troubleshooting.md: each command fails, and says what the page shows.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
own_adapter | sed "s/^own/iwarp0a/" >"$tmp/dat.conf" # so that the servers listen on $ip alone
export DAT_OVERRIDE="$tmp/dat.conf"

sed -n '/^## Five classic/,$p' "${0%/*}/../../docs/guides/troubleshooting.md" | awk '/^```/ { on = !on; next } on' |
	sed "s/127\.0\.0\.1/$ip/g" >"$tmp/replays"
same "$(grep -c '^\$ ' "$tmp/replays")" 5
while IFS= read -r line; do
	case $line in
	'$ '*) exits 1 sh -c "${line#??}" >"$tmp/said" 2>&1 </dev/null ;;
	*) has "$tmp/said" "$(printf '%s\n' "$line" | sed 's/[][*.]/\\&/g; s/…/.*/g')" ;;
	esac
done <"$tmp/replays"
