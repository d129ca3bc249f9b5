# A changed configuration applies with no container disturbed; an invalid one is refused by name, across a restart too.
# alone: --bare
# beyond-upstream: upstream reads its configuration once
# shellcheck source=/dev/null
. "$LAB_HOME/cases/node/standalone.bash"
python3 -uc '
import socket
manager = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
manager.bind("/run/notify")
while True:
    print(manager.recv(99).decode())' >notified &
eventually 10 test -S /run/notify
logged() { grep -q "$1" /var/log/lab/node.log; }
lines() { grep -c "$1" /var/log/lab/node.log; }
started() { (($(lines 'the node has started') == $1)); }
setting() { get configz | jq ".kubeletconfig | $1" | grep -v false; }
NOTIFY_SOCKET=/run/notify WATCHDOG_USEC=900000 launch
eventually 30 logged 'waiting for the configuration file'
eventually 30 grep -q WATCHDOG=1 notified
echo "while it waits for its file, systemd hears: $(sort -u notified | xargs)"

echo 'network: {subnets: [10.4.0.0/24]}' >/etc/coracle/config.yaml
configure 'maxPods: 5\nmaxPod: 6\nhairpinMode: none'
pod steady "$IDLE"
echo "settings saved during the wait: $(status steady .podIP)"
before=$(status steady '.containerStatuses[0].containerID')
logged 'unknown field "maxPod"' && logged 'hairpinMode.* has no effect' && echo "a misspelt and an ignored field are named"
echo "hint chain: $(iptables -t mangle -S KUBE-IPTABLES-HINT)"

configure 'maxPods: 7\nlogging: {format: json}'
eventually 30 setting '.maxPods == 7'
echo "in place: $(grep '^{.*reloaded' /var/log/lab/node.log | jq -r .msg | grep -o maxPods)"
echo "restarts, one for the settings and none for the ignored field: $(lines 'restarting in place')"

configure 'maxPods: 7\nhealthzPort: 10300\nclusterDNS: [10.96.0.10]'
# shellcheck disable=SC2154
for _ in {1..20}; do kill -HUP "$daemon"; sleep 0.05; done
eventually 30 curl -fs http://127.0.0.1:10300/healthz
echo "a new port: $(curl -s http://127.0.0.1:10300/healthz), the old one: $(curl -s http://127.0.0.1:10248/healthz || echo closed)"
kill -0 "$daemon" && echo "the process is the same"

eventually 30 started 2
echo 'network: {subnets: [10.6.0.0/24]}' >/etc/coracle/config.yaml
eventually 30 started 3
pod fresh "$IDLE"
echo "new settings: $(status fresh .podIP)"

configure 'readOnlyPort: 5000'
eventually 30 logged 'refused.*readOnlyPort: 5000.*in use'
configure 'maxPods: lots'
echo 'network: {mtu: big}' >/etc/coracle/config.yaml
eventually 30 logged 'refused.*kubelet.yaml: maxPods'
eventually 30 logged 'refused.*config.yaml: network.mtu'
echo "refused: $(setting .maxPods)"
halt
launch --lock-file=/run/node.lock --exit-on-lock-contention
eventually 30 status steady .podIP
echo "after a restart: $(setting .maxPods), $(curl -s http://127.0.0.1:10300/healthz)"
echo "the container is the same: $(status steady ".containerStatuses[0] | [.containerID == \"$before\", .restartCount]")"

flock -w 20 /run/node.lock echo "the lock is given up to whoever asks"
rm /var/lib/coracle/last-good-config.json
timeout 20 "$LAB_NODE" --config kubelet.yaml 2>&1 | grep -o 'kubelet.yaml: maxPods: expected a whole number'
