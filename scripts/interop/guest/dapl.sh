#!/usr/bin/env bash
# kDAPL on a kernel device: its registry, the real tools, and the tests that need no peer.
# shellcheck source=scripts/interop/guest/lib.sh
. "${0%/*}/lib.sh"
ours=$LAB_GUEST
# shellcheck source=scripts/interop/dapl.sh
. "${0%/*}/../dapl.sh"
go_tests_pass kdapl.test -test.run TestGuest
start_daemon
has "$mnt/dat/registry" "^${device}a from=device device=$device port=1 state=active addrs=$LAB_GUEST,"
has "$mnt/dat/registry" "^lab from=/run/dat.conf:1 device=$device "
against_real_dapl "$device"

echo "-T L -m 20 -w 2 limit_ia limit_pz limit_evd limit_ep limit_rsp limit_psp limit_lmr limit_rpost" >"$mnt/kdapltest"
for feature in hwconn endpoint pz mem connmgt queryinfo; do echo "-T F -f $feature" >"$mnt/kdapltest"; done
if [[ $device == siw0 ]]; then
	gives "not supported" "$mnt/kdapltest" "-T T -s $LAB_GUEST client RR 256 2 client SR server SR"
	last_line_has "adapter siw0a cannot do client RR 256 2: its limit for the segments of an RR is 1"
	gives "not supported" "$mnt/kdapltest" "-T F -f queryinfo case9"
	last_line_has "adapter siw0a cannot create an RMR: device siw0 lacks memory-windows"
fi

# The real tool has never had 50 connections on siw.
echo "-T S -n 31000 --background --name server" >"$mnt/kdapltest"
echo "-T T -s $LAB_GUEST -n 31000 -V -t 8 -w 8 -i 2 client RW 100 3 server RR 100 client SR server SR" >"$mnt/kdapltest"
echo "-T P -s $LAB_GUEST -n 31000 -i 10 RW" >"$mnt/kdapltest"
echo "-T Q -s $LAB_GUEST -n 31000" >"$mnt/kdapltest"
we_passed server "$device"
echo "-b 64 -B 10 --background --name server" >"$mnt/dtest"
echo "-b 64 -B 10 -h $LAB_GUEST" >"$mnt/dtest"
we_passed server "$device"
echo "ok - the limit tests, the FFT cases and both tools pass on ${device}a alone"
