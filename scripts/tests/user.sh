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
helper=$(readlink -f "$(command -v fusermount3)")
for fault in "700:may not run fusermount3" "755:fusermount3 is not setuid"; do
	cp "$helper" helper
	chmod "${fault%%:*}" helper
	mount --bind helper "$helper"
	exits 1 as_user krpingd --mount "$mnt" --detach 2>said
	has said "^krpingd: cannot mount .*${fault#*:}.*krpingd run"
	umount "$helper"
done
exits 1 as_user krpingd --mount /krpingd-test/proc 2>said
has said "permission denied. Give --mount a folder of your own"
exits 1 as_user /usr/bin/setpriv --no-new-privs krpingd --mount "$mnt" 2>said
has said "no_new_privs"

mkdir -m 700 private
exits 1 krpingd --user 65534 --mount private/proc 2>said
has said "user 65534 cannot reach.*left to root"
umount private/proc
echo "server,$at,verbos" | exits 1 krpingd --user 65534 --mount made/proc --start /dev/stdin 2>said
has said "stdin:1: Unrecognized option verbos"
exits 1 krpingd --user 65534 --mount made/proc --metrics-addr nonsense 2>said
has said "metrics-addr takes"
install -m 700 krpingd private
exits 1 private/krpingd --user 65534 --mount made/proc 2>said
has said "user 65534 may not run this program"
test ! -e made
chmod 755 private/krpingd
own_adapter >private/dat.conf
(umask 077 && echo "server,$at,name=standing" | private/krpingd --user 65534 --mount made/proc --detach \
	--start /dev/stdin --log-file private/log --dat-conf private/dat.conf --metrics-addr "$ip:979" >said)
process=/proc/$(sed 's/.* //' said)
same "$(grep -c -e 'serving .*made/proc' -e "metrics are at http://$ip:979" private/log)" 2
has made/proc/dat/registry own
has "$process/comm" '^krpingd$'
exits 1 as_user cat "$process/environ" 2>/dev/null
has made/proc/sessions/standing/result '"uid":65534,.*"listening"'
has "$process/status" '^CapPrm:.0*$'
umount made/proc
await grep -q "left to root" private/log

exits 42 as_user krpingd exec -- ./old-harness "$ip" >/dev/null 2>&1

as_user krpingd --mount "$mnt" --detach >said
if cat "$mnt/krping" 2>/dev/null; then fail "another user entered the tree"; fi
as_user sh -ec "echo server,$at,background >$mnt/krping"
as_user krpingd exec --attach "$mnt" -- sh -ec "echo client,$at,count=1 >/proc/krping"
kill "$(sed 's/.* //' said)"
await as_user test ! -e "$mnt"
if grep " $mnt " /proc/mounts; then fail "the tree is still mounted"; fi
