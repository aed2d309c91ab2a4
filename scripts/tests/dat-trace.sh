#!/bin/sh
# With debug on, a server whose service point fails gives the trace of the 2005 kDAPL.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
own_adapter >"$tmp/dat.conf"
start_daemon --dat-conf "$tmp/dat.conf" --debug
same "$(head -n 3 "$mnt/kmsg")" "kDAPL: DAPL: Started (dapl_init)
kDAPL: Inside dapl_add_one called by iwarp0
KDAPL : Added device iwarp0a to the registry"

krping "server,addr=$ip,port=45278,background"
gives "in use" "$mnt/kdapltest" "-T S -D own -n 45278 --name traced"
# Each EVD gets its name, and every other pointer becomes P.
grep -E '^(kDAPL|DAT):' "$mnt/sessions/traced/log" | sed -E 's/0{16}/NULL/g; s/(ia:|qp )[0-9a-f]{8}/\1LOW32/; s/qpn = .*/qpn = N/' >"$tmp/trace"
evds=$(sed -n 's/.*evd_kcreate.*, \([0-9a-f]*\))$/\1/p' "$tmp/trace")
for name in RECV REQUEST CR CONN; do
	sed -i "s/$(echo "$evds" | head -n 1)/$name/g" "$tmp/trace"
	evds=$(echo "$evds" | tail -n +2)
done
sed -E 's/[0-9a-f]{16}/P/g' "$tmp/trace" | diff "${0%/*}/dat-trace.txt" -
nothing_is_open

echo 0 >"$mnt/debug"
kdapltest -T F -f pz --name quiet
lacks "$mnt/sessions/quiet/log" kDAPL
kdapltest -T F -f pz -d --name asked
has "$mnt/sessions/asked/log" "^kDAPL: dapl_pz_create("
