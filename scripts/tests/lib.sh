# shellcheck shell=sh
# The helpers that all the test scripts share. This file runs under any POSIX shell, with krpingd on the PATH.
# The lib.sh of cluster/, model/ and interop/ each source it, and add only what their own lab needs.
#
#   $tmp        a folder of the test's own
#   $mnt        where start_daemon mounts the tree
#   $ip, $at    a loopback address that no other test uses, and "addr=$ip,port=9999"
#   $at_exit    may be set to a command that undoes what the test has done
#   $case_name  may be set to the name of the current case, for the messages of failed checks on a report
#   $TEST_SH    the command that starts another shell of the kind under test
set -eu
export KRPINGD_DEVICE=iwarp0 # even on a machine with RDMA hardware

tmp=$(mktemp -d)
mnt=$tmp/proc
ip=127.$(($$ / 65536 + 16)).$(($$ / 256 % 256)).$(($$ % 256))
# shellcheck disable=SC2034
at=addr=$ip,port=9999
daemon='' at_exit='' case_name=''

finish() {
	status=$?
	eval "$at_exit" || status=1
	if [ "$status" != 0 ] && [ -f "$tmp/log" ]; then tail -n 20 "$tmp/log" >&2; fi
	if [ -n "$daemon" ]; then
		stop_daemon || status=1
	fi
	rm -rf "$tmp" 2>/dev/null || rm -rf "$tmp" # a detached daemon may just be removing the folder that it made
	exit "$status"
}
trap finish EXIT
trap 'exit 1' TERM

fail() {
	echo "FAIL: $*" >&2
	exit 1
}

# await COMMAND...: polls for a state that nothing announces, for a minute or more.
await() {
	tries=0
	until "$@"; do
		tries=$((tries + 1))
		[ "$tries" -lt 3000 ] || fail "gave up waiting for: $*"
		sleep 0.02
	done
}

same() { [ "$1" = "$2" ] || fail "got '$1', want '$2'"; }

# exits STATUS COMMAND...
exits() {
	want=$1 got=0
	shift
	"$@" || got=$?
	[ "$got" = "$want" ] || fail "$* exited with $got, want $want"
}

has() { grep -q -e "$2" "$1" || fail "no '$2' in $1: $(tail -n 20 "$1")"; }

# lacks FILE PATTERN: the file must be readable, and no line of it may match.
lacks() {
	if grep -e "$2" "$1"; then fail "$1 has '$2'"; elif [ $? != 1 ]; then fail "cannot search $1"; fi
}

# holds [FILE] JQ_EXPRESSION: the expression must give a result, and each result must be true. The default file is $tmp/report.
# The option -e of jq is not enough, because it judges only the last result, and jq 1.6 accepts an empty file.
holds() {
	[ $# = 2 ] || set -- "$tmp/report" "$1"
	jq -es "length > 0 and all(.[]; [$2] | length > 0 and all)" "$1" >/dev/null ||
		fail "${case_name:+$case_name: }$2 is not true of $(jq -c 'del(objects | .findings[]?.cure, .endpoints, .history, (.pairs[]? | select(.state == "passed")))' "$1")"
}

# report_agrees_with STATUS: the exit status, the verdict and the findings of $tmp/report must agree, and each cure must be valid shell.
# shellcheck disable=SC2016
report_agrees_with() {
	holds '[.findings[].severity] as $all | .verdict == (if $all == [] then "passed" elif $all - ["error"] != $all then "failed"
		elif $all - ["incomplete"] != $all then "incomplete" else "warned" end)'
	holds "{passed: 0, warned: 0, failed: 1, incomplete: 3}[.verdict] == $1"
	jq -r '.findings[].cure' "$tmp/report" | sh -n
}

# fabric_finds FINDINGS COMMAND...: a run of fabric must give exactly these findings: "none", or "CAUSE:HOST,HOST+..." in sorted order.
fabric_finds() {
	fabric_findings=$1 fabric_status=0
	shift
	"$@" --json "$tmp/report" >"$tmp/summary" 2>"$tmp/progress" </dev/null || fabric_status=$?
	found_are "$fabric_findings" "$fabric_status"
}

# found_are FINDINGS STATUS: checks the report of a run of fabric that has ended with that status.
found_are() {
	[ "$2" != 2 ] || fail "${case_name:+$case_name: }$(cat "$tmp/progress")"
	holds "[.findings[] | .cause + \":\" + (.hosts // [] | join(\",\"))] | sort | join(\"+\") == \"${1#none}\""
	report_agrees_with "$2"
}

# go_tests_pass PROGRAM FLAG...: a compiled Go test must succeed, and at least one test in it must pass. Its output is in $tmp/out.
go_tests_pass() {
	"$@" -test.v >"$tmp/out" || fail "$*: $(grep -vE '=== RUN|--- (PASS|SKIP)' "$tmp/out")"
	has "$tmp/out" '^--- PASS'
}

# scrape HOST prints the metrics of the daemon on that host.
scrape() { curl -sf --noproxy '*' "http://$1:9791/metrics"; }

# prints_lines COUNT PATTERN COMMAND...: the command must succeed, and exactly COUNT lines of its output must match.
prints_lines() (
	lines=$1 pattern=$2
	shift 2
	output=$("$@") && [ "$(printf '%s\n' "$output" | grep -c -e "$pattern")" = "$lines" ]
)

logged() { grep -q -e "$1" "$tmp/log"; }
stats_are() (stats=$(cat "$mnt/krping") && [ "$stats" = "$1" ])
pinging() { grep -q '^[0-9]*-[a-z0-9_]* [1-9][0-9][0-9]' "$mnt/krping"; }
krping() { echo "$1" >"$mnt/krping"; }

# last_line_has PATTERN: checks the newest line of kmsg.
last_line_has() {
	tail -n 1 "$mnt/kmsg" >"$tmp/last"
	has "$tmp/last" "$1"
}

# refused ERRNO PATTERN COMMAND: the write must fail, and the log must say why.
refused() {
	if (krping "$3") 2>/dev/null; then fail "'$3' passed"; fi
	last_line_has " failed: .*; $1: .*$2"
}

# shellcheck disable=SC2120
start_daemon() {
	krpingd --mount "$mnt" --log-file "$tmp/log" "$@" &
	daemon=$!
	await test -e "$mnt/krping"
}

stop_daemon() {
	kill "$daemon" 2>/dev/null || true
	stopping=$daemon daemon=
	wait "$stopping"
}

unmount() { umount "$1" 2>/dev/null || fusermount3 -u "$1"; }

# need PROGRAM|root: the runner turns this status into a skip.
need() {
	if [ "$1" = root ]; then [ "$(id -u)" = 0 ]; else command -v "$1" >/dev/null; fi && return
	echo "$1"
	exit 77
}

ctl() { echo "$2" >"$mnt/sessions/$1/ctl"; }
result_has() { has "$mnt/sessions/$1/result" "$2"; }
result_shows() { grep -q -e "$2" "$mnt/sessions/$1/result" 2>/dev/null; }

# gives TEXT FILE LINE: the write must fail with the errno that reads as TEXT. Not every shell says which.
gives() {
	line=$(mktemp "$tmp/line.XXXXXX")
	echo "$3" >"$line"
	if LC_ALL=C dd if="$line" of="$2" bs=8192 2>"$line.said"; then fail "'$3' was written"; fi
	has "$line.said" "$1"
}

kdapltest() { echo "$*" >"$mnt/kdapltest"; }
dtest() { echo "$*" >"$mnt/dtest"; }
nothing_is_open() { lacks "$mnt/dat/objects" .; }

# own_adapter prints a dat.conf that ties the adapter "own" to $ip.
own_adapter() { echo "own u2.0 nonthreadsafe default libdaplofa.so.2 dapl.2.0 \"$ip 0\" \"\""; }

# own_fuse_device MODE: for a test that has a mount namespace of its own, and other users.
own_fuse_device() {
	chmod 777 "$tmp"
	mkdir "$tmp/dev"
	mount -t tmpfs dev "$tmp/dev"
	mknod -m "$1" "$tmp/dev/fuse" c 10 229
	mount --bind "$tmp/dev/fuse" /dev/fuse
	umount -l "$tmp/dev"
}
