#!/usr/bin/env bash
# A mesh of the guest's Soft-RoCE and this side's roce0.
# shellcheck source=scripts/interop/lib.sh
. "${0%/*}/lib.sh"
scraped() { scrape "$1" | grep -e "$2" >/dev/null; }

printf '%s\n' "$LAB_HOST" "$LAB_GUEST" >"$LAB_DIR/mesh"
flags="--mesh $LAB_DIR/mesh --mesh-port $port --metrics-addr :9791"
# shellcheck disable=SC2086
start_daemon --device roce0 $flags
guest "timeout 200 $(command -v krpingd) serve --no-mount $flags 2>$LAB_DIR/mesh.log & echo \$! >$LAB_DIR/pid; wait" </dev/null &
await scraped "$LAB_HOST" "^krpingd_mesh_up{device=\"roce0\",peer=\"$LAB_GUEST\"} 1"
await scraped "$LAB_GUEST" "^krpingd_mesh_up{device=\"rxe0\",peer=\"$LAB_HOST\"} 1"
scraped "$LAB_GUEST" '^krpingd_mesh_port_up{device="rxe0",interface="eth0"} 1'
scraped "$LAB_GUEST" '^krpingd_mesh_port_errors_total{'
guest "kill $(<"$LAB_DIR/pid")"
wait $!
await scraped "$LAB_HOST" '^krpingd_mesh_up{.*} 0'
echo "ok - a mesh of roce0 and rxe0"
