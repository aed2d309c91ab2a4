# shellcheck shell=bash
# For the tests that run inside the guest, each with the name of its device as its argument.
# shellcheck source=scripts/interop/lib.sh
. "${BASH_SOURCE[0]%/*}/../lib.sh"
unset KRPINGD_DEVICE
# shellcheck disable=SC2034
device=$1

# The guest is gone after a failure, so this shows what the kernel and the daemon were doing.
explain_failure() {
	[[ $status != 0 && -n $daemon ]] || return 0
	dmesg | tail -n 40
	cat "/proc/$daemon"/task/*/stack
	kill -QUIT "$daemon"
}
at_exit=explain_failure

# pair_at ADDR OPTIONS: a server and a client on this machine must both pass.
pair_at() {
	port=$((port + 1))
	krping "server,addr=$1,port=$port,background,name=server"
	krping "client,addr=$1,port=$port,count=5,validate,name=client,$2"
	ctl server wait
}
