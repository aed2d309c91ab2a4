#!/usr/bin/env bash
# On iWARP a server sets its own TOS, and takes Reads though the driver hides how many the client wants.
profiles="irdma cxgb4"
# shellcheck source=scripts/model/lib.sh
. "${0%/*}/lib.sh"
pair tos=106 rlat,count=1
traced 'accept tos=106 ird=[1-9]'
holds "$tmp/client" '.path | has("mtu") | not'
