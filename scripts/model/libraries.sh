#!/usr/bin/env bash
# One binary must work with a recent rdma-core, with an old one, and with none.
profiles=mlx5
# shellcheck source=scripts/model/lib.sh
. "${0%/*}/lib.sh"

start_daemon
krping "server,addr=$nic,port=1,background,name=server"
krping "client,addr=$nic,port=1,count=100,validate,name=client"
holds "$mnt/sessions/client/result" '.device == "model0" and .state == "passed"'
ctl server wait
stop_daemon

# From here on, only the model can supply a function.
for library in $(PATH=$PATH:/sbin ldconfig -p | awk '$1 ~ /^lib(ibverbs|rdmacm)\.so\.1$/ { print $NF }'); do
	mount --bind /dev/null "$library"
done

# The model usually takes these functions from rdma-core.
cat >"$tmp/borrowed.c" <<'END'
#include <stdlib.h>
#include <rdma/rdma_cma.h>
#pragma GCC visibility push(default)
const char *ibv_event_type_str(enum ibv_event_type type) { return "an event"; }
const char *ibv_wc_status_str(enum ibv_wc_status status) { return "a status"; }
const char *rdma_event_str(enum rdma_cm_event_type type) { return "an event"; }
const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }
int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr, int mask) { return EOPNOTSUPP; }
void rdma_free_devices(struct ibv_context **list) { free(list); }
END

# without FUNCTION...: uses a model that does not export those functions.
without() {
	echo "{ local: $(printf '%s; ' "$@") };" >"$tmp/hidden"
	cc -O0 -shared -fPIC -fvisibility=hidden -Wl,--version-script "$tmp/hidden" -o "$tmp/old$#.so" "${0%/*}"/../lab/modelnic/*.c "$tmp/borrowed.c"
	export LD_PRELOAD=$tmp/old$#.so
}
perftest_passes() {
	krpingd perftest write_bw -d model0 -n 100 "$@" >"$tmp/server" 2>&1 &
	krpingd perftest write_bw -d model0 -n 100 --wait 60 "$@" "$nic" >"$tmp/client" 2>&1 || fail "$(cat "$tmp/client")"
	wait $!
}

without ibv_get_device_index ibv_reg_mr_iova2
pair "" count=100,validate
holds "$tmp/client" '.device == "model0"'
perftest_passes -R

without ibv_get_device_index ibv_reg_mr_iova2 rdma_establish rdma_init_qp_attr
perftest_passes
exits 1 krpingd run "server,addr=$nic,port=1" 2>"$tmp/said"
has "$tmp/said" "needs rdma-core 23 or later"

unset LD_PRELOAD
krpingd devices >"$tmp/said"
has "$tmp/said" "^model0 .*install libibverbs1"
exits 1 krpingd doctor --json >"$tmp/report"
holds "$tmp/report" '.findings[0] | .cause == "no_driver" and (.cure | test("install libibverbs1"))'
exits 1 krpingd run "server,addr=$nic,port=1" 2>"$tmp/said"
has "$tmp/said" "install libibverbs1"
pair dev=iwarp0 dev=iwarp0,count=10
