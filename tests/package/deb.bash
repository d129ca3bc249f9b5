# The .deb under systemd: the examples, stopping, upgrading and a reset.
# shellcheck source=tests/package/debian.bash
. ./debian.bash

touch /var/lib/kubelet/config.yaml
dpkg -i coracle_*.deb >/dev/null
check "beside another kubelet's files it stays off" "inactive disabled" "$(state coracle) $(systemctl is-enabled coracle || true)"
rm /var/lib/kubelet/config.yaml
check "the example runs" 3 "$($examples/run coracle $examples/web.yaml 2>&1 | grep -c '^\[web/client\]')"
dpkg -r coracle >/dev/null

dpkg -i coracle_*.deb >/dev/null
check "otherwise it starts" "active enabled" "$(state coracle) $(systemctl is-enabled coracle)"
check "systemd finds no fault in the units" "" "$(systemd-analyze verify coracle.service coracle-runtime.s{ocket,ervice} 2>&1)"
eventually coracle pods
check "doctor finds no fault" 0 "$(coracle doctor -o json | jq .faults)"

$examples/make-image /var/lib/coracle/import/busybox.tar
cp $examples/sensor-gateway/config.yaml /etc/coracle/
systemctl restart coracle
cp $examples/sensor-gateway/gateway.yaml /etc/coracle/manifests/
ticker localhost/coracle-busybox:1 >/etc/coracle/manifests/ticker.yaml
eventually is_running gateway
eventually serves 21.5 "greenhouse: 21.5"
sed -i s/greenhouse/cellar/ /etc/coracle/manifests/gateway.yaml
eventually serves 9.0 "cellar: 9.0"
echo "ok   the sensor gateway serves its device's readings on a host port, and follows its ConfigMap"

eventually is_running ticker
pid=$(ticker_pid)
systemctl stop coracle
goes_on "a stop leaves pods running" "$pid"
# The socket unit starts the runtime at the first connection.
eventually python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect("/run/coracle/cri.sock")'
eventually test -S /run/coracle/hand-over.sock
systemctl start coracle
eventually is_running ticker
check "the socket unit's runtime hands over to the node" inactive "$(state coracle-runtime.service)"

before=$(main_pid) keeper=$(pgrep -ox coracle-logs)
dpkg -i coracle_*.deb >/dev/null
keeper_is_new() { [[ /proc/$keeper/exe -ef /usr/bin/coracle ]]; }
eventually keeper_is_new
[[ $(main_pid) != "$before" ]] || fail "the upgrade did not restart the node"
eventually is_running ticker
goes_on "an upgrade replaces the node and the keeper, and leaves pods running" "$pid"

systemctl stop coracle
coracle reset --yes --grace 1 >/dev/null
check "reset leaves only the user's archive" /var/lib/coracle/import/busybox.tar "$(leftovers)"
