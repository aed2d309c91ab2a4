# shellcheck shell=bash
# The parts of the model NIC's set-up that the single host and the cluster share. The caller must have its own mount namespace.

# install_model builds the library and the command modelnic, and puts them in a new /dev/shm with an empty state.
install_model() {
	local here=${BASH_SOURCE[0]%/*} cache
	# The library is named for its source, so it is built once.
	cache=${XDG_CACHE_HOME:-$HOME/.cache}/modelnic/$(cat "$here"/*.[ch] "$here"/{control,gpu}/* | sha256sum | cut -c 1-12)
	if [[ ! -e $cache/modelnic ]]; then
		local build
		mkdir -p "$cache"
		build=$(mktemp -d "$cache/build.XXXXXX") # Labs that start together may all have the process ID 1.
		cc -O2 -Wall -Werror -shared -fPIC -fvisibility=hidden -flto -o "$build/modelnic.so" "$here"/*.c
		cc -O2 -Wall -Werror -o "$build/modelnic" "$here"/control/*.c "$here"/{shared,profile,port}.c
		cc -O2 -Wall -Werror -shared -fPIC -o "$build/libcuda.so.1" "$here"/gpu/cuda.c
		cc -O2 -Wall -Werror -shared -fPIC -o "$build/libamdhip64.so" "$here"/gpu/hip.c
		mv "$build"/lib* "$build"/modelnic{.so,} "$cache"
		rmdir "$build"
	fi
	mount -t tmpfs modelnic /dev/shm
	mkdir /dev/shm/bin
	cp "$cache"/modelnic /dev/shm/bin
	cp "$cache"/modelnic.so /dev/shm
	if ((${MODELNIC_GPUS:-0} > 0)); then
		mkdir /dev/shm/lib
		cp "$cache"/lib* /dev/shm/lib
		export LD_LIBRARY_PATH=/dev/shm/lib
	fi
	export MODELNIC_STATE=/dev/shm/modelnic.state PATH=/dev/shm/bin:$PATH
	install -m 666 /dev/null "$MODELNIC_STATE" # Every program maps the state, whichever user runs it.
}

# put FOLDER NAME=VALUE...
put() {
	local file
	mkdir -p "$1"
	for file in "${@:2}"; do echo "${file#*=}" >"$1/${file%%=*}"; done
}

# make_device_files ROOT N makes the files of the device modelN below ROOT/class, which takes the place of /sys/class.
make_device_files() {
	local sys=$1/class/infiniband/model$2
	mkdir -p "$1/removed"
	put "$1/class/pci/0000:3$2:00.0" numa_node=-1 {current,max}_link_width=16 {current,max}_link_speed='16.0 GT/s PCIe'
	put "$sys/ports/1/hw_counters" {out_of_sequence,packet_seq_err,local_ack_timeout_err,rx_write_requests}=0 lifespan=10
	ln -s "../../pci/0000:3$2:00.0" "$sys/device"
	case ${MODELNIC_PROFILE:-} in
	"" | mlx5) put "$sys/ports/1/counters" {port_xmit_data,port_rcv_data,port_rcv_errors,symbol_error,link_downed}=0 ;;&
	mlx5 | bnxt_re)
		put "$sys/ports/1/gid_attrs/types" {0,2}='IB/RoCE v1' {1,3}='RoCE v2'
		put "$sys/ports/1/gid_attrs/ndevs" {0,1,2,3}="model$2"
		;;
	esac
}

# make_node_files ROOT N adds the files that only a node of the cluster has. Most files of the interface are links to the real ones.
make_node_files() {
	local port=$1/class/infiniband/model$2/ports/1 net=$1/class/net/model$2 real=/sys/devices/virtual/net/model$2
	put "$1/class/pci/0000:3$2:00.0/net/model$2" dev_port=0
	put "$net" carrier_down_count=0
	put "$net/statistics" rx_crc_errors=0
	ln -s "$real"/{address,carrier,dev_port,flags,ifindex,mtu,operstate} "$net"
	ln -s "$real"/statistics/{rx,tx}_{bytes,packets,errors,dropped} "$net/statistics"
	put "$port/pkeys" 0=0xffff
	case ${MODELNIC_PROFILE:-} in
	"")
		put "$port/pkeys" 1=0x0000
		put "$net" pkey=0xffff type=32
		;;
	mlx5 | bnxt_re)
		put "$port/gid_attrs/types" {4,6}='IB/RoCE v1' {5,7}='RoCE v2'
		put "$port/gid_attrs/ndevs" {4,5,6,7}="model$2"
		;;&
	*) put "$net" type=1 ;;
	esac
}

# make_gpu_files ROOT NICS puts the host's NICs and its MODELNIC_GPUS GPUs in a PCI tree, two of each below each switch.
# It comes before make_device_files. The folders ROOT/pci, ROOT/module and ROOT/mm take the places of those in /sys.
make_gpu_files() {
	local n switch port vendor=0x10de link=({current,max}_link_width=16 {current,max}_link_speed='16.0 GT/s PCIe')
	mkdir -p "$1"/{pci,module,mm}
	if [[ ${MODELNIC_GPU_VENDOR:-} == amd ]]; then
		vendor=0x1002
		put "$1/mm/memory_peers/amdkfd" version=1.0
	else
		put "$1/module/nvidia_peermem" version=570.0
	fi
	for ((n = 0; n < MODELNIC_GPUS || n < $2; n++)); do
		switch=pci0000:00/0000:00:1$((n / 2)).0/0000:1$((n / 2)):00.0
		if ((n < $2)); then
			port=$switch/0000:2$((n / 2)):0$((n % 2)).0
			add_pci_device "$1" "$port"
			add_pci_device "$1" "$port/0000:3$n:00.0" vendor=0x1b36 class=0x020000
			ln -s "$port/0000:3$n:00.0" "$1/class/pci"
		fi
		if ((n < MODELNIC_GPUS)); then
			port=$switch/0000:2$((n / 2)):0$((2 + n % 2)).0
			add_pci_device "$1" "$port"
			add_pci_device "$1" "$port/0000:a$n:00.0" vendor=$vendor class=0x030200 numa_node=-1 "${link[@]}" \
				resource=$'0x00000000a0000000 0x00000000a0ffffff 0x0000000000040200\n0x0000200000000000 0x0000201fffffffff 0x000000000014220c'
		fi
	done
}

# add_pci_device ROOT PATH NAME=VALUE... By default it is a bridge. Its configuration space has no extended capability.
add_pci_device() {
	put "$1/class/pci/$2" vendor=0x1000 device=0xc030 class=0x060400 irq=0 resource='0x0 0x0 0x0' "${@:3}"
	truncate -s 4096 "$1/class/pci/$2/config"
	ln -s "/sys/class/pci/$2" "$1/pci"
}
