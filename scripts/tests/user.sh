#!/bin/sh
# An ordinary user can serve and exec where /dev/fuse is open, and is told the cure where it is not.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
need root
need setpriv
need fusermount3

# The test changes /dev/fuse only in a mount namespace of its own.
if [ "${1:-}" != inside ]; then
	# shellcheck disable=SC2086
	unshare --mount $TEST_SH "$0" inside
	exit
fi
own_fuse_device 600
cp "$(command -v krpingd)" "${0%/*}/old-harness" "$tmp"
cd "$tmp"
as_user() { /usr/bin/setpriv --reuid 65534 --regid 65534 --clear-groups env PATH="$tmp:/usr/bin:/bin" TMPDIR="$tmp" "$@"; }

exits 1 as_user krpingd --mount "$mnt" 2>said
has said "chmod 666 /dev/fuse.*krpingd run"
exits 125 as_user krpingd exec -- true 2>said
has said "/dev/fuse"
exits 1 as_user krpingd run "server,addr=$ip,port=1" 2>said
has said "EACCES"

chmod 666 /dev/fuse
exits 42 as_user krpingd exec -- ./old-harness "$ip" >/dev/null 2>&1

as_user krpingd --mount "$mnt" --detach >said
if cat "$mnt/krping" 2>/dev/null; then fail "another user entered the tree"; fi
as_user sh -ec "echo server,$at,background >$mnt/krping"
as_user krpingd exec --attach "$mnt" -- sh -ec "echo client,$at,count=1 >/proc/krping"
kill "$(sed 's/.* //' said)"
await as_user test ! -e "$mnt"
if grep " $mnt " /proc/mounts; then fail "the tree is still mounted"; fi
