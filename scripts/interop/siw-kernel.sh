#!/usr/bin/env bash
# The ibverbs provider on the guest's siw0.
# shellcheck source=scripts/interop/lib.sh
. "${0%/*}/lib.sh"

for script in conformance pings refusals hotplug; do guest_runs "$script" siw0; done

# Against iwarp0 out here, in both roles.
start_daemon
for options in size=64 size=1M rlat wlat,size=9k bw,duplex,size=9k; do
	port=$((port + 1))
	krping "server,addr=$LAB_HOST,port=$port,background,name=here"
	guest "$(command -v krpingd) run client,addr=$LAB_HOST,port=$port,count=10,validate,$options" >"$tmp/there"
	ctl here wait
	has "$tmp/there" " passed: role=client device=siw0 .* iterations=10 "
done
port=$((port + 1))
guest "export PATH=$PATH; krpingd exec -- sh -ec 'echo server,addr=0.0.0.0,port=$port >/proc/krping; dmesg -t'" >"$tmp/there" &
krping "client,addr=$LAB_GUEST,port=$port,count=10,size=100k,validate,crc,wait=60"
wait $!
has "$tmp/there" " passed: role=server device=siw0 .* iterations=10 "
echo "ok - siw0 and iwarp0, in both roles"
