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
