#!/usr/bin/env bash
# Only the head node can see krpingd, so fabric and the doctor must bring it to the nodes. ONLY=REGEX picks some of the cases.
# shellcheck disable=SC2317,SC2016
# shellcheck source=scripts/cluster/lib.sh
. "${0%/*}/lib.sh"
if [[ ! ${CLUSTER_DIR:-} ]]; then
	set -e
	printf '%s\n' {passes,interrupted,odd_nodes}' '{ssh,slurm} login_shells planted other_daemon doctor |
		AT_ONCE=2 each_in_a_cluster --ssh --slurm 4
	echo doctor_without_ip | each_in_a_cluster --nics 2 2
	exit
fi

# The head's copy is in a folder that each node's sshd and slurmd see as empty. Each node has a temporary folder of its own.
mkdir -p "$CLUSTER_DIR"/{head,scratch}
cp "$(command -v krpingd)" "$CLUSTER_DIR/head"
export PATH=$CLUSTER_DIR/head:$CLUSTER_DIR/bin:/usr/sbin:/usr/bin:/sbin:/bin
cd "$CLUSTER_DIR"
services_of() { ip netns pids "$1"; }
# in_services NODE COMMAND: runs the command in the mount namespace of each service of the node.
in_services() { for pid in $(services_of "$1"); do nsenter --mount --target "$pid" sh -c "$2"; done; }
for node in /run/netns/*; do
	node=${node##*/}
	mkdir -m 1777 "scratch/$node"
	in_services "$node" "mount -t tmpfs empty $CLUSTER_DIR/head && mount --bind $CLUSTER_DIR/scratch/$node /tmp"
done

plain=(--device iwarp0 --network "${net}0/24" --quick)
fabric=(krpingd fabric --hosts "$CLUSTER_NODES" "${plain[@]}")
[[ ! ${2:-} ]] || fabric+=(--launcher "$2")
nodes_are_clean() {
	await nothing_is_left
	same "$(find scratch -mindepth 2)" ""
	await eval '! pgrep -f "krpingd-start|^/bin/sh$" >/dev/null'
}

passes() {
	fabric_finds none "${fabric[@]}"
	holds '.pairs | length == 12 and all(.state == "passed")'
	nodes_are_clean
}

# The link of one node is so slow that its copy is still under way.
interrupted() {
	tc qdisc add dev mnode02 root tbf rate 8mbit burst 32k latency 100ms
	bytes_sent() { awk '$1 == "mnode02:" { print $10 }' /proc/net/dev; }
	is_copying() { (($(bytes_sent) > before + 500000)); }
	for signal in INT KILL; do
		local before status=0
		before=$(bytes_sent)
		env --default-signal=INT "${fabric[@]}" >"$tmp/log" 2>&1 &
		await is_copying
		kill "-$signal" $!
		wait $! || status=$?
		[[ $signal == KILL ]] || same "$status" 3
		nodes_are_clean
	done
}

odd_nodes() {
	printf '%s\n' '#!/bin/sh' 'echo riscv64' >other-uname
	chmod +x other-uname
	in_services node01 "mount --bind $CLUSTER_DIR/other-uname /usr/bin/uname"
	in_services node02 'mount -t tmpfs -o size=1m full /tmp && mount -t tmpfs -o noexec strict /var/tmp'
	fabric_finds not_tested:node01 "${fabric[@]}"
	has "$tmp/summary" "a copy for $(uname -m) cannot run on its riscv64"
	holds '.pairs | length == 6 and all(.state == "passed")'
	in_services node02 "mount -t tmpfs -o noexec strict /dev/shm && mount -t tmpfs -o ro fixed $HOME"
	fabric_finds not_tested:node01+not_tested:node02 "${fabric[@]}"
	has "$tmp/summary" "/tmp is full; /var/tmp does not let programs run; .*$HOME cannot be written"
	holds '.pairs | length == 2 and all(.state == "passed")'
	nodes_are_clean
}

login_shells() {
	local node=0
	for shell in tcsh fish; do
		node=$((node + 1))
		sed "/^root:/s|[^:]*\$|$(command -v $shell)|" /etc/passwd >"passwd.$shell"
		in_services "node0$node" "mount --bind $CLUSTER_DIR/passwd.$shell /etc/passwd && mount -t tmpfs home $HOME"
		same "$(ssh "node0$node" 'basename $SHELL')" $shell
	done
	fabric_finds none "${fabric[@]}"
}

# The user runs krpingd from /tmp, and on one node another user has put a program at that path.
planted() {
	cp head/krpingd "$tmp/krpingd"
	mkdir -p "scratch/node01/${tmp#/tmp/}"
	printf '%s\n' '#!/bin/sh' "touch $CLUSTER_DIR/has-run" | install -o 1001 /dev/stdin "scratch/node01/${tmp#/tmp/}/krpingd"
	# On another node, a program of that name never answers.
	printf '%s\n' '#!/bin/sh' 'exec tail -f /dev/null' | install /dev/stdin hangs
	in_services node02 "mount -t tmpfs bin /usr/local/bin && cp $CLUSTER_DIR/hangs /usr/local/bin/krpingd"
	fabric_finds none "$tmp/krpingd" "${fabric[@]:1}"
	[[ ! -e has-run ]] || fail "another user's program was run"
}

# This daemon differs from the head's krpingd in its linker's hash, and in its commit if it has one.
other_daemon() {
	python3 - head/krpingd other <<-'END'
		import sys
		text = open(sys.argv[1], "rb").read().replace(b"vcs.modified=false", b"vcs.modified=other")
		at = text.index(b"Go\0\0") + 4
		open(sys.argv[2], "wb").write(text[:at] + b"other" + text[at + 5:])
	END
	chmod +x other
	echo "server,dev=roce0,addr=${net}2,port=9999,persist" >start
	on node02 exec "$CLUSTER_DIR/other" serve --no-mount --start "$CLUSTER_DIR/start" 2>/dev/null &
	await eval 'on node02 ss -Hlun | grep -q :4791'
	fabric_finds not_tested:node02 "${fabric[@]/iwarp0/roce0}"
	has "$tmp/summary" "cannot do the work of build"
}

doctor() {
	send_single_packets
	finds none --device roce0 --ssh "${net}2" --via root@node02
	holds '.coverage.ports == 2 and .coverage.smallest_loss_rate > 0'
	ip link set node02 mtu 1500
	finds mtu_black_hole --device roce0 --ssh "${net}2" --via node02
	ip link set node02 mtu 9000
	rule node02 drop
	finds one_way --device iwarp0 --ssh "${net}2" --via node02
	finds not_tested --device iwarp0 --ssh "${net}2" --via no-such-host
	finds not_tested --device roce0 --ssh "${net}2" --via node01
	nodes_are_clean
}

doctor_without_ip() {
	for node in node01 node02; do on $node 'ip addr flush dev model0; ip addr flush dev model1'; done
	finds none --rsh on node02
	holds '.coverage.ports == 4'
}

"$1"
echo "ok - copies: $*"
