# shellcheck shell=sh disable=SC2094,SC2154,SC3045,SC3067
# This script starts the agent on one host. The coordinator first sets name, build, path, is_path_shared, size and machine.
#
# The script prints whether the host has or lacks that build of krpingd. It then reads a line with a number of bytes and
# their hash, and then those bytes. They are a copy of krpingd if any host on the same input lacks it.

# end STATUS TEXT tells the coordinator why there is no agent, or why the agent has ended.
# It then reads the rest of the input, because srun gives no input to any task once one task has stopped reading.
end() {
	printf '@krpingd %s exit %d %.300s\n' "$name" "$1" "$2" | head -n 1
	clean_up
	[ -z "${SLURMD_NODENAME:-}" ] || cat >/dev/null
	exit "$1"
}

# In a folder such as /tmp, another user of this host could have put a program at the coordinator's path.
is_trusted() {
	[ "$1" = krpingd ] || [ "$is_path_shared" = false ] || { [ -O "$1" ] && [ ! -h "$1" ] && is_own_or_sticky "${1%/*}"; }
}
is_own_or_sticky() { [ -O "$1" ] || [ -k "$1" ]; }

# Whatever has the name krpingd here may hang.
briefly() { if command -v timeout; then timeout -s KILL 5 "$@"; else "$@"; fi; }

find_program() {
	for program in "$path" krpingd; do
		if is_trusted "$program" && briefly "$program" fabric-agent "$build" </dev/null >/dev/null 2>&1; then return; fi
	done
	return 1
}

# make_room PARENT makes a file of the right size, which descriptor 3 writes and descriptor 4 reads. The file loses its
# name before the copy begins, so that nobody can replace it, and so that it goes away however the run ends.
make_room() {
	problem="is missing, or is another user's"
	is_own_or_sticky "$1" || return
	problem="cannot be written"
	folder=$(mktemp -d "$1/krpingd.XXXXXX") || return
	problem="is full"
	echo '#!/bin/sh' >"$folder/krpingd" || return
	problem="does not let programs run"
	chmod 700 "$folder/krpingd" && "$folder/krpingd" || return
	exec 3<>"$folder/krpingd" 4<"$folder/krpingd"
	rm -rf "$folder"
	problem="is full"
	[ "$(ulimit -f)" = unlimited ] || problem="is full, or ulimit -f is too low"
	fallocate -l "$size" /proc/self/fd/3 || head -c "$size" /dev/zero >/proc/self/fd/3
}

# On NFS the folder cannot be removed while the file is open.
clean_up() {
	exec 3>&- 4<&-
	[ ! -d "$folder" ] || rm -rf "$folder"
}

prepare_copy() {
	[ "$(uname -m)" = "$machine" ] || end 126 "a copy for $machine cannot run on its $(uname -m)"
	command -v sha256sum >/dev/null || end 126 "it has no sha256sum with which to check a copy"
	problems=
	for parent in "${TMPDIR:-}" /tmp /var/tmp /dev/shm "${XDG_RUNTIME_DIR:-}" "${HOME:-}"; do
		[ -n "$parent" ] || continue
		if make_room "$parent" 2>/dev/null; then return; fi
		clean_up
		problems="$problems${problems:+; }$parent $problem"
	done
	end 126 "no folder can take a copy: $problems"
}

folder=
trap clean_up EXIT
trap 'exit 1' HUP INT TERM PIPE
if find_program; then
	echo "@krpingd-start $name has"
	read -r count _ || exit
	[ "$count" = 0 ] || head -c "$count" >/dev/null
else
	prepare_copy
	echo "@krpingd-start $name lacks"
	read -r count hash || exit
	head -c "$count" >&3
	exec 3>&-
	[ "$(sha256sum </proc/self/fd/4)" = "$hash  -" ] || end 126 "the copy that it was sent arrived changed or cut short"
	program=/proc/self/fd/4
fi
exec 5>&1
said=$("$program" fabric-agent "$build" "$name" 2>&1 >&5)
end $? "$said"
