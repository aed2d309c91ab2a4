#!/bin/sh
# A report replaces an earlier one whole or not at all, and never overwrites an input.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
need root
need setpriv
need jq

if [ "${1:-}" != inside ]; then
	# shellcheck disable=SC2086
	unshare --mount $TEST_SH "$0" inside
	exit
fi
chmod 755 "$tmp"
cp "$(command -v krpingd)" "$tmp/krpingd" # where another user can run it
cd "$tmp"
mkdir disk
mount -t tmpfs -o size=64k,mode=755 disk disk
at_exit="cd / && umount -l $tmp/disk"

# No host can be reached through this remote shell, so a run is short, exits with 3, and still has a report.
printf '#!/bin/sh\nexit 255\n' >rsh
chmod 755 rsh
echo 'n[1-2]' >hosts
fabric() { "$tmp/krpingd" fabric --rsh ./rsh --hosts @hosts "$@" >out 2>said; }
as_user() { /usr/bin/setpriv --reuid 1001 --regid 1001 --clear-groups "$tmp/krpingd" fabric --rsh ./rsh --hosts @hosts "$@" >out 2>said; }
is_report() { same "$(tail -n 1 "$1")" ']}'; }

is_refused() {
	phrase=$1
	shift
	before=$(cat hosts rsh last)
	exits 2 fabric "$@"
	has said "$phrase"
	same "$(cat hosts rsh last)" "$before"
}
exits 3 fabric --json last
first=$(jq -c . last)
# A failed run must not become the baseline, however often it is repeated.
for _ in 1 2; do
	exits 3 "$tmp/krpingd" fabric --rsh ./rsh --hosts 'other[1-2]' --json last --baseline last >out 2>said
	same "$(jq -c '.hosts[0].name, .baseline' last)" "$(printf '"other1"\n%s' "$first")"
done
is_report last
ln -s last link
ln hosts hard
ln -s new dangling
is_refused "which is the baseline" --html last --baseline last
is_refused "which is the baseline" --junit link --baseline disk/../last
is_refused "which is the list of hosts" --json hosts
is_refused "which is the list of hosts" --html hard
is_refused "which is the remote shell" --json rsh
is_refused "which is the remote shell" --rsh "sh ./rsh" --json rsh
is_refused "two reports" --json last --html link
is_refused "two reports" --json ./new --junit dangling
is_refused "no such file" --json new --html absent/page
[ ! -e new ] || fail "a refused command made a file"
for flag in --start --mesh --dat-conf; do
	exits 2 krpingd serve --mount "$mnt" "$flag" hosts --log-file hard 2>said
	has said "which is the file of $flag"
done

# Streams are written, and never replaced.
exits 3 fabric --json /dev/null --html /dev/null
mkfifo pipe
cat pipe >piped &
exits 3 fabric --json pipe
wait $!
is_report piped
echo first >appended
exits 3 krpingd fabric --rsh ./rsh --hosts @hosts --json /dev/stdout >>appended 2>said
same "$(head -n 1 appended)" first
is_report appended
exits 3 fabric --json /dev/fd/3 3>>appended
same "$(head -n 1 appended) $(grep -c '"verdict"' appended)" "first 2"

# These files are replaced by a rename, through a bind mount, and in a folder that the user cannot write.
touch disk/plain disk/mounted disk/theirs bound
mount --bind disk/mounted bound
at_exit="umount $tmp/bound && $at_exit"
chown 1001 disk/theirs
write_all() {
	exits "$1" fabric --json disk/plain
	cp said said.plain
	exits "$1" fabric --json bound
	cp said said.mounted
	exits "$1" as_user --json disk/theirs
	cp said said.theirs
}
write_all 3
for name in plain mounted theirs; do is_report "disk/$name" && cp "disk/$name" "kept.$name"; done
exits 2 as_user --json disk/plain
has said "permission denied"

echo 'n[1-150]' >hosts
exits 1 dd if=/dev/zero of=disk/rest bs=4096 2>/dev/null
write_all 1
for name in plain mounted theirs; do
	has "said.$name" "no space left"
	cmp "disk/$name" "kept.$name"
done

# perftest's report has the same care.
perftest_pair() {
	krpingd perftest write_bw -R -n 5 --source_ip "$ip" >/dev/null 2>&1 &
	exits "$1" krpingd perftest write_bw -R -n 5 "$ip" --wait 60 --out_json_file=disk/plain >out 2>said
	wait $! || true
}
perftest_pair 1
has said "no space left"
cmp disk/plain kept.plain
same "$(find disk -type f | wc -l)" 4
rm disk/rest
perftest_pair 0
has disk/plain '"n_iterations": 5'
exits 1 krpingd perftest write_bw -R "$ip" --out_json_file=absent/report >out 2>said
has said "absent/report: no such file"
