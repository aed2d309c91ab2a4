#!/usr/bin/env bash
# A device with no reliable connections says so, and nothing waits on it.
profiles=efa
# shellcheck source=scripts/model/lib.sh
. "${0%/*}/lib.sh"
start_daemon
has "$mnt/devices" "^model0 unusable: .*reliable connections"
for command in "server,addr=0.0.0.0,port=1" "client,addr=$nic,port=1"; do refused ENODEV "reliable connections.*dev=iwarp0" "$command"; done
pair dev=iwarp0 dev=iwarp0,count=5
