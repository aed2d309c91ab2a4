#!/usr/bin/env bash
# rxe0 beside a device that comes and goes. When a link goes down under both ends of a connection, Linux
# 6.1's rxe sometimes never finishes destroying one that has sent its DREQ. The kernel logs that.
# shellcheck source=scripts/interop/lib.sh
. "${0%/*}/lib.sh"

set -m # so that the job can be ended whole
guest_runs hotplug rxe0 &
set +m
while kill -0 $! 2>/dev/null; do
	if grep cm_destroy_id_wait_timeout "$LAB_DIR/console.log"; then
		kill -- "-$!"
		exit 75
	fi
	sleep 0.5
done
wait $!
