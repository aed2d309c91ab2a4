# shellcheck shell=bash
# The scenes of the soak. Each runs whole tests at the worker's address, and checks both verdicts.
# shellcheck disable=SC2034,SC2154
common_scenes=(ping ping ping benchmark faulty_ping bad_command transaction perftest_pair)
rare_scenes=(standing_server killed_writer "killed_${DEVICE:-iwarp0}_peer" "${DEVICE:-iwarp0}_garbage" faulty_dapl phases stalled
	rping_pair stop_after_silence stop_after_failure stop_after_pass stop_in_a_pause stop_with_an_old_answer signalled_writer
	faulty_perftest standing_perftest attached_client many_connections asked_status fabric_without_agents stopped_fabric)
# These take a second or more.
long_scenes=(examined_server examined_listener)

# become N: each worker has an address, an adapter and session names of its own.
become() {
	me=w$1 ip=127.$(($$ % 100 + 20)).$(($$ / 100 % 256)).$(($1 + 1))
	at=addr=$ip,port=9999 RANDOM=$((SEED * 1000 + $1))
}

write_dat_conf() {
	local n
	for ((n = 0; n < WORKERS; n++)); do become "$n" && own_adapter | sed "s/^own/$me/"; done >"$tmp/dat.conf"
}

one_of() { choice=${*:RANDOM % $# + 1:1}; }

# ends SESSION VERDICT: VERDICT is a pattern for the state or, after a failure, for the errno.
ends() {
	local result status=0
	ctl "$me$1" wait 2>/dev/null || status=$?
	read -r result <"$mnt/sessions/$me$1/result"
	[[ $result =~ \"(state|errno)\":\"($2)\" ]] || fail "want $2 in scene ${FUNCNAME[1]}, got $result"
	[[ $2 == passed && $status == 0 || $2 != passed && $status != 0 ]] || fail "status $status for $result"
}

server() { krping "server,$at,background,name=${me}s,${1:-}" || fail "no server in scene ${FUNCNAME[1]}: $(cat "$mnt/sessions/${me}s/result")"; }
passes() { "$@" || fail "$* failed in scene ${FUNCNAME[1]}: $(cat "$mnt/sessions/${me}c/result")"; }
fails() { if "$@" 2>/dev/null; then fail "$* passed"; fi; }
client() { krping "client,$at,name=${me}c,$1"; }
rping_file() { echo "-a $ip $*" >"$mnt/rping"; }
doctor_file() { echo "$*" >"$mnt/doctor"; }
fabric_file() { echo "$*" >"$mnt/fabric"; }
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
	one_of size=0:EINVAL wait=0:ECONNREFUSED fault=no_device:ENODEV fault=no_register:EOPNOTSUPP dev=none:ENODEV gpu=0:EOPNOTSUPP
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

rping_pair() {
	rping_file -s -S 9000 --background --name "${me}s"
	passes rping_file -c -V -C 9 -S $((RANDOM % 8000 + 23)) --name "${me}c"
	ends s passed
}

# perftest_end SESSION TEST FLAG...: iWARP needs the connection manager.
perftest_end() {
	local manager=-R
	[[ $DEVICE == iwarp0 ]] || manager=
	echo "${*:2} -d $DEVICE $manager --name $me$1" >"$mnt/perftest"
}
perftest_server() { perftest_end s "$@" --source_ip "$ip" --background; }
perftest_client() { perftest_end c "$@" "$ip"; }

perftest_pair() {
	local tests=({write,read,send}_{bw,lat} "write_bw -b" "read_bw -q 9" "send_bw -q 2") size=$((RANDOM % 9000 + 8))
	[[ $DEVICE == iwarp0 ]] || tests+=(atomic_bw atomic_lat "write_bw --write_with_imm" "send_lat -z")
	choice=${tests[RANDOM % ${#tests[@]}]}
	[[ $choice == atomic* ]] || choice+=" -s $size"
	choice+=" --validate -n $((RANDOM % 20 + 5))"
	perftest_server "$choice"
	passes perftest_client "$choice"
	ends s passed
}

faulty_perftest() {
	one_of corrupt@2:EBADMSG disconnect@1:ECONNRESET bad_rkey@3:EPROTO
	perftest_server read_lat --validate -s 64 -n 9
	fails perftest_client read_lat --validate -s 64 -n 9 --fault "${choice%:*}"
	ends c "${choice#*:}"
	ends s failed
}

standing_perftest() {
	perftest_server write_bw -n 5 --persist
	for _ in 1 2 3; do passes perftest_client write_bw -n 5; done
	ctl "${me}s" stop
	ends s passed
}

attached_client() {
	server
	passes krpingd run --attach "$mnt" "client,$at,name=${me}c,validate,count=5" >/dev/null
	ends s passed
}

# On a machine this busy the doctor must still find no fault in the link.
examined_server() {
	server persist
	krpingd doctor --port 9999 "$ip" >"$tmp/$me.said" || fail "$(cat "$tmp/$me.said")"
	ctl "${me}s" stop
	ends s passed
}

examined_listener() {
	echo "--listen --device $DEVICE --port 9000 --background --name ${me}s $ip" >"$mnt/doctor"
	passes doctor_file --device "$DEVICE" --port 9000 --name "${me}c" "$ip"
	ctl "${me}s" stop
	ends s stopped
}

many_connections() {
	one_of write read send
	server
	passes client "bw,op=$choice,qps=$((RANDOM % 12 + 1)),tos=$((RANDOM % 64 * 4)),validate,count=40,size=$((RANDOM % 9000 + 1))"
	ends s passed
}

asked_status() {
	server
	krpingd status --mount "$mnt" >"$tmp/$me.said"
	has "$tmp/$me.said" " ${me}s .* listening"
	passes client count=1
	ends s passed
}

fabric_without_agents() {
	fails fabric_file --name "${me}c" --hosts 'n[1-3]' --rsh false --load incast --json "$tmp/$me.json" --html "$tmp/$me.html"
	ends c ENODATA
}

stopped_fabric() {
	fabric_file --name "${me}c" --background --hosts a,b --rsh "'sh -c \"cat >/dev/null; exit\"'"
	ctl "${me}c" stop
	ends c stopped
}

# endless_pair starts a server, and a client process that goes on for ever. $peer is its ID.
endless_pair() {
	local said=$tmp/$me.said
	: >"$said"
	one_of persist: persist:wlat persist:rlat persist:bw persist:bw,duplex persist:interval=1000 : :wlat dapl:T dapl:P
	if [[ $choice == dapl:* ]]; then
		local ops=(client SR server SR)
		[[ $choice == dapl:T ]] || ops=(RR)
		dapl_server
		krpingd kdapltest -T "${choice#*:}" -s "$ip" -i 2000000000 "${ops[@]}" >"$said" 2>&1 &
	else
		server "${choice%:*}"
		krpingd run "client,$at,debug,${choice#*:}" >"$said" 2>&1 &
	fi
	peer=$!
	await grep -q -e 'recv completion' -e 'Starting Test' "$said"
}

is_suspended() { ! grep -qs '^State:.[RSD]' "/proc/$peer/task/"*/status; }

# A client is suspended or killed or, where the caller has made a set for that in nftables, cut off.
stop_after_silence() {
	local peer how ways=(STOP KILL ${dead_links:+link})
	endless_pair
	how=${ways[RANDOM % ${#ways[@]}]}
	case $how in
	STOP) kill -STOP "$peer" && await is_suspended ;;
	KILL) kill -9 "$peer" && { wait "$peer" 2>/dev/null || true; } ;;
	link) nft add element "$dead_links" "{ $ip }" ;;
	esac
	ctl "${me}s" stop
	if [[ $how == KILL ]]; then # only TCP is sure to tell of it
		ends s "stopped|failed"
	else
		kill -9 "$peer" 2>/dev/null || true
		wait "$peer" 2>/dev/null || true
		ends s stopped
	fi
	[[ $how != link ]] || nft delete element "$dead_links" "{ $ip }"
}

stop_after_failure() {
	server persist
	fails client validate,fault=corrupt@5
	ctl "${me}s" stop
	ends c EBADMSG
	ends s failed
}

stop_after_pass() {
	if ((RANDOM % 2)); then
		server persist
		passes client validate,count=5
	else
		dapl_server
		passes dapl_client T -i 5 client SR server SR
	fi
	ctl "${me}s" stop
	ends s passed
}

stop_in_a_pause() {
	server persist
	one_of "" rlat wlat
	client "$choice,interval=1000,background"
	await result_shows "${me}c" '"iterations":1,'
	ctl "${me}s" stop
	ends s passed
	ends c ECONNRESET
}

# A client is suspended, perhaps with an answer unread, and is stopped after its server has hung.
stop_with_an_old_answer() {
	local said=$tmp/$me.said peer hung status=0
	: >"$said"
	one_of "" rlat wlat bw
	krpingd run "server,$at" >/dev/null 2>&1 &
	hung=$!
	krpingd run "client,$at,debug,wait=60,$choice" >"$said" 2>&1 &
	peer=$!
	await has_worked "$said"
	kill -STOP "$peer" && await is_suspended
	kill -STOP "$hung" && peer=$hung await is_suspended
	kill -TERM "$peer" && kill -CONT "$peer"
	wait "$peer" || status=$?
	kill -9 "$hung"
	wait "$hung" 2>/dev/null || true
	[[ $status == 130 ]] || fail "status $status for $choice: $(tail -n 5 "$said")"
}

has_worked() { (($(grep -c completion "$1") > 20)); }

# The writer outlives its signal, and must not hear of a pass.
signalled_writer() {
	(
		trap : USR1
		writer=$BASHPID
		(await result_shows "${me}c" 'port=1,wait=1000".*"connecting"' && kill -USR1 "$writer") &
		fails client port=1,wait=1000
		wait
	)
	ends c stopped
}
