#!/bin/sh
# Under hidepid a daemon that has /proc's group keeps it, and so tells signals apart. One without it says why it cannot.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
need root
need setpriv
if [ "${1:-}" != inside ]; then
	# shellcheck disable=SC2086
	unshare --mount $TEST_SH "$0" inside
	exit
fi
own_fuse_device 666
mount -t proc -o hidepid=2,gid=4242 proc /proc
cp "$(command -v krpingd)" "$tmp"

# signalled GROUP: a writer gets SIGWINCH, for which it has a handler.
signalled() {
	/usr/bin/setpriv --groups "$1" "$tmp/krpingd" --user 65534 --mount "$mnt" --detach >/dev/null
	at_exit="umount $mnt"
	$TEST_SH -c "trap : WINCH; echo server,$at >$mnt/krping" 2>/dev/null &
	await stats_are "1 listen"
	kill -s WINCH $!
}

signalled 4242
krping "client,$at,count=2000"
wait $!
umount "$mnt"

signalled 4243
exits 1 wait $!
has "$mnt/kmsg" " stopped: .*hidepid"
