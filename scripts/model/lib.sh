# shellcheck shell=bash
# What the tests on the model NIC add to the shell tests' library. A test sets $profiles first, and runs
# once on each of them.
if [[ ! ${MODELNIC_STATE:-} ]]; then
	for profile in ${profiles:?}; do
		MODELNIC_PROFILE=${profile#default} "${BASH_SOURCE[0]%/*}/../lab/modelnic/run" bash "$0" || exit
		echo "ok - ${0##*/} on $profile"
	done
	exit
fi
# shellcheck source=scripts/tests/lib.sh
. "${BASH_SOURCE[0]%/*}/../tests/lib.sh"
set -o pipefail
unset KRPINGD_DEVICE
nic=$MODELNIC_ADDR port=10000
export MODELNIC_TRACE=$tmp/trace

# pair SERVER_OPTIONS CLIENT_OPTIONS: both must pass, as two processes. Their results are in $tmp/server and $tmp/client.
pair() {
	port=$((port + 1))
	: >"$MODELNIC_TRACE"
	krpingd run --json "server,addr=$nic,port=$port,wait=60,$1" >"$tmp/server" 2>"$tmp/server.log" &
	${under:-} krpingd run --json "client,addr=$nic,port=$port,wait=60,$2" >"$tmp/client" 2>"$tmp/client.log" || fail "$(cat "$tmp/client.log")"
	wait $! || fail "$(cat "$tmp/server.log")"
}

traced() { has "$MODELNIC_TRACE" "$1"; }

ours() { krpingd perftest "$@" --wait 60; }
real_perftest() { timeout 60 "ib_$1" -F "${@:2}"; }
has_port() { [[ $(ss -Hltn "sport = :$port") ]]; }

# both SERVER CLIENT TEST FLAG...: two ends of perftest must pass. Their output is in $tmp/server and $tmp/client.
both() {
	port=$((port + 1))
	: >"$MODELNIC_TRACE"
	"$1" "${@:3}" -p "$port" >"$tmp/server" 2>&1 &
	[[ $2 == ours ]] || await has_port
	"$2" "${@:3}" -p "$port" localhost >"$tmp/client" 2>&1 || fail "$*: $(cat "$tmp"/{client,server})"
	wait $! || fail "$*: $(cat "$tmp/server")"
}

# with FILE VALUE COMMAND...: the file has that value while the command runs.
with() {
	local before
	before=$(<"$1")
	echo "$2" >"$1"
	"${@:3}"
	echo "$before" >"$1"
}
