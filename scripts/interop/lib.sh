# shellcheck shell=bash
# What the interop tests add to the shell tests' library. They run under rdmalab.
# shellcheck source=scripts/tests/lib.sh
. "${BASH_SOURCE[0]%/*}/../tests/lib.sh"

# siw keeps a port for a while after a test, so each test takes a new one.
port=$((10000 + $$ % 100 * 200))

# rping SECONDS ARG...: its status proves nothing, and it may hang at its end, so only its output counts.
rping() { "$in_guest" "timeout $1 stdbuf -oL rping ${*:2} 2>&1" || true; }
in_guest=guest
[[ ! -d /sys/class/infiniband/${1:-none} ]] || in_guest="eval"

# guest_runs SCRIPT DEVICE: runs one of guest/ there, with the programs that were built here.
guest_runs() { guest "export PATH=$PATH INTEROP_ALL=${INTEROP_ALL:-}; timeout 500 bash $PWD/scripts/interop/guest/$1.sh $2"; }

# rping_saw FILE COUNT
rping_saw() {
	same "$(grep -c 'ping data: rdma-ping-' "$1")" "$2"
	if grep -E 'mismatch|failed|error' "$1"; then fail "rping complained"; fi
}

# client_against_rping ADDR SIZE COUNT [OPTIONS]
client_against_rping() {
	port=$((port + 1))
	rping 60 -s -a "$1" -p "$port" -S "$2" -v >"$tmp/rping" &
	krping "client,addr=$1,port=$port,size=$2,count=$3,validate,wait=60,${4:-}"
	wait $!
	rping_saw "$tmp/rping" "$3"
	last_line_has " passed: role=client .* counters: $((32 * $3)) $((2 * $3)) $((32 * $3)) $((2 * $3)) 0 0 0 0$"
	echo "ok - client to rping at $1: $3 pings of $2 ${4:-}"
}

# server_against_rping ADDR SIZE COUNT [OPTIONS]
server_against_rping() {
	port=$((port + 1))
	krping "server,addr=$1,port=$port,size=$2,count=$3,validate,${4:-}" &
	await listening
	rping 60 -c -a "$1" -p "$port" -S "$2" -C "$3" -vV >"$tmp/rping"
	wait $!
	rping_saw "$tmp/rping" "$3"
	last_line_has " passed: role=server .* $(($2 * $3)) $3 $(($2 * $3)) $3$"
	echo "ok - server for rping at $1: $3 pings of $2 ${4:-}"
}

listening() { grep -q "\"state\":\"listening\".*:$port\"" "$mnt/results"; }
