#!/usr/bin/env bash
# fabric between the guest's Soft-RoCE and this side, which has no kernel device. The environment of its agent names roce0.
# shellcheck source=scripts/interop/lib.sh
. "${0%/*}/lib.sh"
unset KRPINGD_DEVICE

# The guest has no sshd, so its agent's streams go by a TCP connection that it opens.
cat >"$tmp/rsh" <<END
#!/usr/bin/env python3
import os, socket, subprocess, sys, threading
host, words = sys.argv[1], sys.argv[2:]
if host == "here":
    os.execve(words[0], words, dict(os.environ, KRPINGD_DEVICE="roce0"))
listener = socket.create_server(("$LAB_HOST", $port))
agent = subprocess.Popen(["guest", "timeout 200 %s <>/dev/tcp/$LAB_HOST/$port >&0" % " ".join(words)], stdin=subprocess.DEVNULL)
link = listener.accept()[0]
link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
def send():
    while text := os.read(0, 65536):
        link.sendall(text)
    link.shutdown(socket.SHUT_WR)
threading.Thread(target=send, daemon=True).start()
while text := link.recv(65536):
    os.write(1, text)
os._exit(agent.wait())
END
chmod +x "$tmp/rsh"

fabric() { krpingd fabric --hosts here,guest --rsh "$tmp/rsh" --network "$LAB_HOST/24" --json "$tmp/report" >"$tmp/log" 2>&1; }

fabric || true
holds '.verdict != "failed" and [.endpoints[].device] == ["roce0", "rxe0"] and (.pairs | length == 2 and all(.state == "passed" and .gbps > 0))'
echo "ok - fabric between roce0 and rxe0"

at_exit="nft delete table inet fabric"
nft -f - <<<"table inet fabric { chain in { type filter hook input priority 0; udp dport 4791 drop; }; }"
exits 1 fabric
holds '[.findings[] | select(.severity == "error") | .cause] == ["blocked"]'
echo "ok - fabric finds a firewall before rxe0"
