#!/usr/bin/env bash
# Each fault is made for real among eight nodes, and fabric must give that one finding, with the right hosts.
# The rows take turns at Slurm and ssh. With CLUSTER_ALL=1 each has both.
# shellcheck disable=SC2317
# shellcheck source=scripts/cluster/lib.sh
. "${0%/*}/lib.sh"

table="\
switch_mtu    roce0  mtu_black_hole:node04
host_mtu      roce0  mtu_mismatch:node04
firewall      roce0  blocked:node04
loss          roce0  loss:node04
one_way       roce0  one_way:node04
slow          roce0  slow:node04
dead          roce0  unreachable:node04
unplugged_nic roce0  wrong_interface:node04
two           roce0  loss:node07+mtu_black_hole:node04
link          roce0  blocked:node04,node07
group         roce0  unreachable:node04,node05,node06"
[[ ! ${CLUSTER_ALL:-} ]] || table+="
no_cable      roce0  unreachable:node04
rare_loss     roce0  loss:node04
bad_member    roce0  bad_path:node04
bit_flips     roce0  corruption:node04
both_mtus     roce0  mtu_black_hole:node04+mtu_mismatch:node07
switch_mtu    iwarp0 mtu_black_hole:node04
loss          iwarp0 loss:node04
one_way       iwarp0 one_way:node04
slow          iwarp0 slow:node04"

if [[ ! ${CLUSTER_DIR:-} ]]; then
	awk -v all="${CLUSTER_ALL:-}" 'all || NR % 2 { print $0, "slurm" } all || NR % 2 == 0 { print $0, "ssh" }' <<<"$table" |
		AT_ONCE=${AT_ONCE:-3} each_in_a_cluster --ssh --slurm 8
	exit
fi

fault=$1 device=$2 findings=$3 launcher=$4 check=true
switch_mtu() { send_single_packets && ip link set node04 mtu 1500; }
host_mtu() { on "${1:-node04}" ip link set eth0 mtu 1500; }
firewall() { rule node04 "udp dport 4791 drop"; }
loss() { rule "${1:-node04}" "numgen random mod 100 == 0 drop"; }
one_way() { rule node04 drop && check='.findings[0].text | test("Packets pass from 192.0.2.4 ")'; }
slow() { tc qdisc add dev node04 root tbf rate 20mbit burst 64k latency 50ms; }
dead() { ip link set node04 down && ip link set mnode04 down && check='[.pairs[] | select(.state == "passed")] | length == 42'; }
no_cable() { ip link set node04 down && check='.findings[0].text | test("has no link")'; }
unplugged_nic() {
	on node04 "ip link add eth1 type veth peer name loose; $(add_address 104 eth1) metric 2000; ip link set eth1 up"
	check='.findings[0].endpoints == ["node04/eth1"]'
}
two() { switch_mtu && loss node07; }
both_mtus() { switch_mtu && host_mtu node07; }
link() { rule node04 "ip saddr ${net}7 udp dport 4791 drop"; }
group() {
	ip link add leaf up type bridge
	for node in node04 node05 node06; do ip link set "$node" master leaf; done
	check='[.pairs[] | select(.state == "passed")] | length == 5 * 4 + 3 * 2'
}
rare_loss() { rule node04 "numgen inc mod 1000 == 999 drop"; }
bad_member() { rule node04 "th sport != 4791 jhash th sport . th dport mod 3 seed 1 == 0 drop"; }
bit_flips() { rule node04 "udp dport 4791 meta length > 1000 numgen inc mod 20 == 0 @th,4000,8 set 0x55"; }

$fault
command=(krpingd fabric --hosts "$CLUSTER_NODES")
[[ $launcher == ssh ]] || command=(salloc --quiet --nodes 8 krpingd fabric)
fabric_finds "$findings" "${command[@]}" --device "$device" --network "${net}0/24"
holds "$check"
await nothing_is_left
echo "ok - fabric: $* ($(jq .seconds "$tmp/report") s)"
