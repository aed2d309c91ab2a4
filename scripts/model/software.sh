#!/usr/bin/env bash
# No command passes in software in the place of a NIC, unless the user has named a software device.
profiles=mlx5
# shellcheck source=scripts/model/lib.sh
. "${0%/*}/lib.sh"
for link in rping ib_write_bw; do ln -s "$(command -v krpingd)" "$tmp/$link"; done

# passes_on DEVICE "SERVER COMMAND" "CLIENT COMMAND"
passes_on() {
	port=$((port + 1))
	$2 -p $port --wait 60 --json >"$tmp/server" 2>"$tmp/server.log" &
	$3 -p $port --wait 60 --json >"$tmp/client" 2>"$tmp/client.log" || fail "$3: $(cat "$tmp/client.log")"
	wait $! || fail "$2: $(cat "$tmp/server.log")"
	holds "$tmp/client" ".device == \"$1\""
}

# fails_with STATUS PATTERN COMMAND...
fails_with() {
	exits "$1" "${@:3}" >"$tmp/said" 2>&1
	has "$tmp/said" "$2"
}

# With a NIC, the commands that name no address meet on the NIC, as the originals do.
passes_on model0 "krpingd rping -s" "krpingd rping -c -C 3"
passes_on model0 "$tmp/rping -s" "$tmp/rping -c -C 3"
passes_on model0 "$tmp/rping -s -a 127.0.0.1" "$tmp/rping -c -C 3 -a localhost"
passes_on iwarp0 "krpingd rping -s -a 127.0.0.1" "krpingd rping -c -C 3 -a 127.0.0.1"

# A listener follows a caller that names a software device.
krpingd doctor --listen >"$tmp/listener" &
at_exit="kill $!"
await grep -qs listening "$tmp/listener"
krpingd doctor --json --device iwarp0 "$nic" >"$tmp/report"
holds "$tmp/report" '.verdict == "passed" and ([.checks[] | scan("device [a-z0-9]+")] | unique == ["device iwarp0"])'

# With no RDMA hardware, only the links, the doctor and the mesh refuse.
modelnic remove model0
fails_with 255 "no RDMA-capable NIC was found.*KRPINGD_DEVICE=iwarp0" "$tmp/rping" -c -a 127.0.0.1
fails_with 255 "no RDMA-capable NIC was found" "$tmp/rping" -s -P
fails_with 1 "no RDMA-capable NIC was found.*-d roce0" "$tmp/ib_write_bw"
fails_with 1 "error software_only" krpingd doctor "$nic"
KRPINGD_DEVICE=iwarp0 passes_on iwarp0 "$tmp/rping -s" "$tmp/rping -c -C 3"
passes_on roce0 "$tmp/ib_write_bw -d roce0" "$tmp/ib_write_bw -d roce0 localhost"
passes_on roce0 "krpingd perftest write_bw" "krpingd perftest write_bw localhost"
pair "" count=1

# With a NIC whose RDMA driver is not loaded, every command refuses.
mkdir -p /sys/class/net/model0/device
for drivers in mlx5_core:mlx5_ib bnxt_en:bnxt_re ice:irdma cxgb4:iw_cxgb4; do
	ln -sfn "../../../drivers/${drivers%:*}" /sys/class/net/model0/device/driver
	cure="modprobe -a ${drivers#*:} ib_uverbs rdma_ucm"
	fails_with 1 "the NIC model0: .*$cure.*dev=iwarp0" krpingd run "client,addr=$nic,port=1"
	fails_with 1 "$cure" krpingd perftest write_bw localhost
	fails_with 255 "$cure" krpingd rping -s
	fails_with 1 "$cure.*the adapter iwarp0a" krpingd dtest
	fails_with 1 "$cure" krpingd doctor
done
pair dev=iwarp0 dev=iwarp0,count=1

printf '%s\n' "$nic" "${nic%.*}.77" >"$tmp/hosts"
start_daemon --mesh "$tmp/hosts"
has "$mnt/metrics" '^krpingd_mesh_device_ok 0'
lacks "$mnt/metrics" '^krpingd_mesh_up'
lacks "$mnt/krping" .
krpingd status >"$tmp/status" || true
has "$tmp/status" "waiting for a NIC: .*iw_cxgb4"
