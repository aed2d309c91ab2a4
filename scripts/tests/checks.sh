#!/bin/sh
# The files doctor and fabric run a check as a session. scripts/cluster/mesh.sh runs them between hosts.
# shellcheck source=scripts/tests/lib.sh
. "${0%/*}/lib.sh"
need jq
doctor() { echo "$*" >"$mnt/doctor"; }
start_daemon
lacks "$mnt/mesh" .

doctor "--listen --background --name listener $ip"
has "$mnt/doctor" "listening"
gives "Address already in use" "$mnt/doctor" "--listen $ip"
doctor "--name link $ip"
holds "$mnt/sessions/link/result" '.tool == "doctor" and .state == "passed" and .report.verdict != "failed" and .seconds > 0'
has "$mnt/sessions/link/log" "connections: .* passed"
ctl listener stop

gives "Remote I/O error" "$mnt/doctor" "--name nobody $ip"
holds "$mnt/sessions/nobody/result" '.errno == "EREMOTEIO" and .report.findings[0].cause == "no_listener"'

gives "Invalid argument" "$mnt/doctor" "--colour red"
gives "No such device" "$mnt/doctor" "--device absent0"
gives "Invalid argument" "$mnt/fabric" "--hosts a,b --json relative.json"
last_line_has "relative.json must be an absolute path"
gives "Invalid argument" "$mnt/fabric" "--hosts a,b --rsh false --json $tmp/log"
last_line_has "is the file of the daemon's --log-file"
gives "Invalid argument" "$mnt/perftest" "write_bw --out_json --out_json_file=$tmp/log"
last_line_has "is the file of the daemon's --log-file"
mkfifo "$tmp/fifo"
gives "Invalid argument" "$mnt/fabric" "--hosts @$tmp/fifo"
last_line_has "is not a plain file"

gives "No data available" "$mnt/fabric" "--name down --hosts a,b --rsh 'sh -c \"exit 3\"'"
holds "$mnt/sessions/down/result" '[.report.findings[] | select(.cause == "not_tested") | .hosts[]] | sort == ["a", "b"]'

# A stop ends a run that is still waiting for its hosts. Without the exit, a shell may close its output before it runs cat.
echo "--name waiting --background --hosts a,b --rsh 'sh -c \"cat >/dev/null; exit\"'" >"$mnt/fabric"
ctl waiting stop
result_has waiting '"state":"stopped"'
