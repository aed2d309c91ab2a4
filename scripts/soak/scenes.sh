# shellcheck shell=bash
# The scenes of the soak. Each runs whole tests at the worker's address, and checks both verdicts.
# shellcheck disable=SC2034,SC2154
common_scenes=(ping ping ping benchmark faulty_ping bad_command transaction)
rare_scenes=(standing_server killed_writer "killed_${DEVICE:-iwarp0}_peer" "${DEVICE:-iwarp0}_garbage" faulty_dapl phases stalled)

one_of() { choice=${*:RANDOM % $# + 1:1}; }

# ends SESSION VERDICT: VERDICT is a pattern for the state or, after a failure, for the errno.
ends() {
	local result status=0
	ctl "$me$1" wait 2>/dev/null || status=$?
	read -r result <"$mnt/sessions/$me$1/result"
	[[ $result =~ \"(state|errno)\":\"($2)\" ]] || fail "want $2 in scene ${FUNCNAME[1]}, got $result"
	[[ $2 == stopped || $2 == passed && $status == 0 || $2 != passed && $status != 0 ]] || fail "status $status for $result"
}

server() { krping "server,$at,background,name=${me}s,${1:-}"; }
passes() { "$@" || fail "$* failed in scene ${FUNCNAME[1]}: $(cat "$mnt/sessions/${me}c/result")"; }
fails() { if "$@" 2>/dev/null; then fail "$* passed"; fi; }
client() { krping "client,$at,name=${me}c,$1"; }
dapl_server() { kdapltest -T S -D "$me" --background --name "${me}s"; }
dapl_client() { kdapltest -T "$1" -D "$me" -s "$ip" --name "${me}c" "${@:2}"; }

ping() {
	one_of fastreg mr mw dma fastreg,server_inv,read_inv mr,crc
	[[ $DEVICE == iwarp0 ]] || choice=${choice%,crc}
	server
	passes client "validate,count=$((RANDOM % 20 + 1)),size=$((RANDOM % 9000 + 1)),mem_mode=$choice"
	ends s passed
}

benchmark() {
	one_of rlat wlat bw bw,duplex fr
	server
	passes client "$choice,validate,count=$((RANDOM % 20 + 1)),size=$((RANDOM % 9000 + 1))"
	ends s passed
}

faulty_ping() {
	one_of corrupt@2:EBADMSG disconnect@1:ECONNRESET bad_rkey@3:EPROTO reject:ECONNREFUSED
	if ((RANDOM % 2)); then
		server
		fails client "validate,count=9,fault=${choice%:*}"
		ends c "${choice#*:}"
		ends s failed
	else
		server "fault=${choice%:*}"
		fails client validate,count=9
		ends s "${choice#*:}"
	fi
}

bad_command() {
	one_of size=0:EINVAL wait=0:ECONNREFUSED fault=no_device:ENODEV fault=no_register:EOPNOTSUPP dev=none:ENODEV
	fails client "${choice%:*}"
	ends c "${choice#*:}"
}

transaction() {
	dapl_server
	passes dapl_client T -i 5 -V -t $((RANDOM % 2 + 1)) client RW 300 2 server RR client SR 256 server SR 256
	passes dapl_client P -i 10 RW
	passes dapl_client Q
	ends s passed
}

faulty_dapl() {
	one_of corrupt@2:EBADMSG disconnect@1:ECONNRESET bad_rkey@3:EPROTO
	dapl_server
	fails dapl_client T -i 5 -V --fault "${choice%:*}" client RW client SR server SR
	ends c "${choice#*:}"
	passes dapl_client Q
	ends s failed
}

phases() {
	one_of -u -w -D -p -c
	dtest -P "$me" -B 10 -b 5000 "$choice" --background --name "${me}s"
	passes dtest -P "$me" -h "$ip" -B 10 -b 5000 "$choice" --name "${me}c"
	ends s passed
}

stalled() {
	server
	fails client fault=stall@1,timeout=0.05
	ends c ETIMEDOUT
	if result_shows "${me}c" '"iterations":1,'; then
		ends s failed
	else # a busy machine took that long to connect, and the server may still be waiting for a client
		ctl "${me}s" stop 2>/dev/null || true
		ctl "${me}s" wait 2>/dev/null || true
	fi
}

standing_server() {
	local clients=() pid
	server persist
	for _ in 1 2 3 4; do
		krping "client,$at,count=5,validate" &
		clients+=($!)
	done
	for pid in "${clients[@]}"; do passes wait "$pid"; done
	await result_shows "${me}s" '"passed":4'
	ctl "${me}s" stop
	ends s passed
}

killed_writer() {
	server
	client count=2000000000 &
	await result_shows "${me}s" '"iterations":[1-9]'
	kill -9 $!
	wait $! 2>/dev/null || true
	ends c stopped
	ends s passed
}

killed_iwarp0_peer() {
	server
	krpingd run "client,$at,size=64k" >/dev/null &
	await result_shows "${me}s" '"iterations":[1-9]'
	kill -9 $!
	wait $! 2>/dev/null || true
	ends s ECONNRESET
}

# No kernel says that this one has gone. With duplex it always owes an answer.
killed_roce0_peer() {
	server timeout=0.5
	krpingd run "client,$at,bw,duplex" >/dev/null &
	await result_shows "${me}s" '"iterations":[1-9]'
	kill -9 $!
	wait $! 2>/dev/null || true
	ends s ETIMEDOUT
}

roce0_garbage() {
	server
	client interval=0.001,validate,background
	head -c $((RANDOM + 1)) /dev/urandom | dd bs=$((RANDOM % 300 * 4 + 16)) status=none 2>/dev/null >"/dev/udp/$ip/4791" || true
	await result_shows "${me}c" '"iterations":[1-9]'
	ctl "${me}c" stop
	ends c passed
	ends s passed
}

# Noise does not use a server up. Noise behind a good handshake fails its own session.
iwarp0_garbage() {
	local silent peer
	server
	exec {silent}<>"/dev/tcp/$ip/9999"
	head -c $((RANDOM + 1)) /dev/urandom 2>/dev/null >"/dev/tcp/$ip/9999" || true
	passes client count=3
	ends s passed
	exec {silent}>&-
	server
	exec {peer}<>"/dev/tcp/$ip/9999"
	printf 'MPA ID Req Frame\0\1\0\0' >&"$peer"
	read -r -N 16 _ <&"$peer"
	head -c $((RANDOM + 1)) /dev/urandom 2>/dev/null 1>&"$peer" || true
	exec {peer}>&-
	ends s failed
}
