#!/usr/bin/env bash
# perftest's programs, against Debian's and against themselves, and what their flags ask of a NIC.
profiles="default mlx5 irdma"
# shellcheck source=scripts/model/lib.sh
. "${0%/*}/lib.sh"
need ib_write_bw

for test in {write,read,send,atomic}_{bw,lat}; do
	case $MODELNIC_PROFILE:$test in
	:*) for ends in real_perftest:ours ours:real_perftest; do both "${ends%:*}" "${ends#*:}" "$test"; done ;;
	mlx5:*) for flag in -F -R -ze --validate; do both ours ours "$test" "$flag"; done ;;
	*:[wrs]*) for flag in -F --validate; do both ours ours "$test" -R "$flag"; done ;;
	esac
done
if [[ ! $MODELNIC_PROFILE ]]; then # Debian's does not compare flags
	real_perftest write_bw -n 100 -p 9000 >/dev/null &
	if ours write_bw -n 100 -b -p 9000 localhost >"$tmp/client" 2>&1; then fail "-b passed against a passive end: $(cat "$tmp/client")"; fi
	has "$tmp/client" "EPROTO: .*does not compare flags" # whose report is whatever its stack held
	wait $! || true
fi
[[ $MODELNIC_PROFILE == mlx5 ]] || exit 0

for flags in "-R" "-b"; do both ours ours send_bw -c UD "$flags"; done
for flags in "-q 4 -r 16" "-R -b" "-c UD -R" "-a -n 20 --send_with_imm"; do
	# shellcheck disable=SC2086
	both ours ours send_bw --use-srq $flags
done
both ours ours send_lat --use-srq --send_with_imm --validate
both ours ours write_bw -q 3 --mr_per_qp --retry_count 2
same "$(grep -c 'register ' "$MODELNIC_TRACE") $(grep -c 'retries=2' "$MODELNIC_TRACE")" "6 6"
both ours ours write_bw -R --retry_count 0 -x 200 -m 256
traced "retries=0"
export MODELNIC_REPORT=1
both ours ours write_bw -s 8 -n 1000
has "$tmp/client" "posts=1000 requests=1000 signaled=10 inline=0"
has "$tmp/client" "GID index       : 3"
has "$tmp/server" relaxed=1
both ours ours write_bw -s 8 -n 1000 -l 10 -Q 5 -I 8 --disable_pcie_relaxed -m 512 --tclass 106 -u 18 -x 1
has "$tmp/client" "posts=100 requests=1000 signaled=200 inline=1000"
lacks "$tmp/server" relaxed=1
traced "path mtu=512 class=106"
traced "timeout=18"
both ours ours write_lat
has "$tmp/client" "inline=1000"
lacks "$tmp/server" relaxed=1
