#!/usr/bin/env bash
# A real API server must take the manifests and admit their pods. No kubelet runs: the image's own files then run on the nodes
# with each pod's own arguments, as its user, with no capability and a root that cannot be written.
# shellcheck source=scripts/cluster/lib.sh
. "${0%/*}/lib.sh"
if [[ ! ${CLUSTER_DIR:-} ]]; then
	echo manifests | each_in_a_cluster 3
	exit
fi
for program in kube-apiserver kubectl etcd umoci dnsmasq openssl; do need $program; done
manifests=${0%/*}/../examples/kubernetes

etcd --data-dir "$tmp/etcd" >"$tmp/etcd.log" 2>&1 &
openssl genrsa -out "$tmp/key" 2048 2>/dev/null
echo 'token,admin,1,system:masters' >"$tmp/tokens"
kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir "$tmp/certs" --bind-address 127.0.0.1 --advertise-address 198.51.100.254 --token-auth-file "$tmp/tokens" \
	--service-account-key-file "$tmp/key" --service-account-signing-key-file "$tmp/key" --service-account-issuer https://lab.example \
	--service-cluster-ip-range 203.0.113.0/24 >"$tmp/log" 2>&1 &
server=$!
kubectl() { HOME=$tmp NO_PROXY='*' command kubectl --server https://127.0.0.1:6443 --insecure-skip-tls-verify --token token "$@"; }

"${0%/*}/../package/image" "$tmp" >/dev/null
mkdir "$tmp/image"
tar -C "$tmp/image" -xf "$tmp"/*.oci.tar
umoci unpack --image "$tmp/image:$(umoci list --layout "$tmp/image")" "$tmp/bundle"
root=$tmp/bundle/rootfs
chmod 755 "$tmp" "$tmp/bundle"
mkdir "$root"/{proc,sys,etc/krpingd}
entrypoint=$(jq -r '.process.args[0]' "$tmp/bundle/config.json")
chroot "$root" "$entrypoint" --version | grep -q "iwarp roce ibverbs"
for driver in "$root"/usr/lib/*/libibverbs/*.so; do # each must find its own libraries
	chroot "$root" "$(cd "$root" && echo lib*/ld-linux*)" --list "${driver#"$root"}" >/dev/null
done

await kubectl get --raw /readyz >/dev/null 2>&1
for name in software nics; do
	kubectl apply --validate=strict --warnings-as-errors -f "$manifests/$name.yaml" -o json >"$tmp/$name.json"
	jq '.items[] | select(.kind == "DaemonSet") | .metadata.namespace as $in | .spec.template | {apiVersion: "v1", kind: "Pod"} + . | .metadata += {name: "one", namespace: $in}' \
		"$tmp/$name.json" >"$tmp/$name.pod"
	kubectl create serviceaccount default --namespace "$(jq -r .metadata.namespace "$tmp/$name.pod")" >/dev/null
	kubectl create --warnings-as-errors -f "$tmp/$name.pod" >/dev/null
	jq -e --arg tag ":$(umoci list --layout "$tmp/image")" '.spec.containers[0].image | endswith($tag)' "$tmp/$name.pod" >/dev/null
done
jq '.metadata.name = "two" | .spec.hostNetwork = true' "$tmp/software.pod" >"$tmp/privileged.pod"
exits 1 kubectl create -f "$tmp/privileged.pod" 2>"$tmp/said"
has "$tmp/said" "violates PodSecurity"
kill "$server"

# What Kubernetes would provide: the Service's name, and the ConfigMap's file.
service=$(jq -r '.items[] | select(.kind == "Service" and .spec.clusterIP == "None") | .metadata | "\(.name).\(.namespace).svc.cluster.local"' "$tmp/software.json")
for n in 1 2 3; do echo "$net$n $service"; done >"$tmp/dns"
dnsmasq --keep-in-foreground --conf-file=/dev/null --no-resolv --no-hosts --addn-hosts="$tmp/dns" --pid-file= --user=root --listen-address=198.51.100.254 --bind-interfaces &
dns=$!
echo "nameserver 198.51.100.254" >"$root/etc/resolv.conf"
jq -j '.items[] | select(.kind == "ConfigMap") | .data.hosts' "$tmp/nics.json" >"$root/etc/krpingd/hosts"

# start_pods MANIFEST [FLAG...]: runs the pod on each node, with its own arguments and then the flags.
start_pods() {
	local args user
	args=$(jq -r '.spec.containers[0].args | @sh' "$tmp/$1.pod") user=$(jq -r '.spec.securityContext | "\(.runAsUser):\(.runAsGroup)"' "$tmp/$1.pod") pods=()
	for node in node0{1..3}; do
		on "$node" "mount --bind -o ro $root $root; mount -t proc proc $root/proc; mount -t sysfs -o ro sysfs $root/sys;" \
			"exec env -i setpriv --no-new-privs --bounding-set=-all,+sys_chroot,+setuid,+setgid /usr/sbin/chroot --userspec $user --groups '' $root $entrypoint $args" \
			"${@:2}" 2>>"$tmp/log" &
		pods+=($!)
	done
	for node in node0{1..3}; do await shows "$node" '^krpingd_mesh_hosts '; done
	has "/proc/${pods[0]}/status" '^CapEff:.0*$'
}
stop_pods() {
	kill "${pods[@]}"
	wait "${pods[@]}"
}
await_full_mesh() { for n in 1 2 3; do await has_up $n 2; done; }

# These nodes have no NIC, so the pods for NICs must wait. They probe the ConfigMap's hosts only if a software device is named.
start_pods nics
shows node01 '^krpingd_mesh_device_ok 0'
shows node01 '^krpingd_mesh_up{' 0
stop_pods
start_pods nics --device roce0
await_full_mesh
stop_pods

start_pods software
await_full_mesh
sed -i '$d' "$tmp/dns"
kill -s HUP $dns
await shows node01 '^krpingd_mesh_up{' 1
kill $dns
await shows node01 '^krpingd_mesh_source_ok 0'
shows node01 '^krpingd_mesh_up.* 1$'
echo "ok - the manifests, and the image with their arguments"
