#!/bin/sh
# --log-file survives logrotate, with no signal, and a full disk.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
need root
need logrotate
need jq

if [ "${1:-}" != inside ]; then
	# shellcheck disable=SC2086
	unshare --mount $TEST_SH "$0" inside
	exit
fi
mkdir "$tmp/disk"
mount -t tmpfs -o size=64k,mode=755 disk "$tmp/disk"
at_exit="umount -l $tmp/disk"
log=$tmp/disk/log
start_daemon --log-file "$log" --log-format json

# say WORD: has the daemon log a line with it.
say() { exits 1 krping "$1" 2>/dev/null; }

for method in create nocreate copytruncate; do
	say "before$method"
	printf '%s {\n rotate 1\n %s\n}\n' "$log" "$method" >"$tmp/rotate.conf"
	logrotate -f -s "$tmp/state" "$tmp/rotate.conf"
	say "after$method"
	has "$log.1" "before$method"
	has "$log" "after$method"
	jq -e . "$log" >/dev/null
done

exits 1 dd if=/dev/zero of="$tmp/disk/filler" 2>/dev/null
for n in $(seq 30); do say "lost$n"; done
rm "$tmp/disk/filler"
say again
tail -n 1 "$log" | jq -r .message | grep -q 'Unrecognized option again'
[ "$(jq -R 'fromjson? // "torn" | select(. == "torn")' "$log" | wc -l)" -le 1 ] || fail "more than one line is torn"
