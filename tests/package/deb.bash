# The .deb under systemd: the examples, stopping, upgrading, a read-only root, kubeadm's package, reset and removal.
# shellcheck source=tests/package/guest.bash
. ./guest.bash
examples=/usr/share/coracle/examples
state() { systemctl is-active "$1" || true; }
main_pid() { systemctl show --property=MainPID --value coracle; }

# dpkg knows only the libraries that a box must have. Reading the machine's whole database takes the guest minutes.
mkdir -p /var/tmp/dpkg/{info,updates,triggers}
dpkg-query --status libc6 libgcc-s1 libseccomp2 >/var/tmp/dpkg/status
touch /var/tmp/dpkg/info/{libc6,libgcc-s1,libseccomp2}:amd64.list
echo 1 >/var/tmp/dpkg/info/format
mount --bind /var/tmp/dpkg /var/lib/dpkg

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

# The guest's serial port, looped back, stands in for the sensor's adapter.
ln -s ttyS0 /dev/ttyUSB0
exec 3<>/dev/ttyS0
stty raw -echo <&3
python3 -c 'import fcntl, struct, termios; fcntl.ioctl(3, termios.TIOCMBIS, struct.pack("I", 0x8000))'
serves() { echo "$1" >&3; sleep 1; [[ $(curl -fsS -m 5 http://127.0.0.1:8080/) == "$2" ]]; }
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

mount --rbind /var /var
mount -o remount,bind,ro /
[[ ! -w /etc && ! -w /usr && ! -w /tmp ]] || fail "the root is still writable"
systemctl start coracle
eventually is_running gateway
eventually serves 4.5 "cellar: 4.5"
check "with a read-only root, a fresh node runs pods, and doctor finds no fault" "in 0" \
  "$(coracle exec gateway -- echo in) $(coracle doctor -o json | jq .faults)"
mount -o remount,bind,rw /

dpkg -i coracle-kubeadm_*.deb >/dev/null
check "kubeadm's package makes it the kubelet" "active Kubernetes" "$(state kubelet) $(kubelet --version | cut -d' ' -f1)"
check "with kubeadm's flags" 1 "$(grep -c -e --bootstrap-kubeconfig "/proc/$(main_pid)/cmdline")"
systemctl stop kubelet
check "which stops by that name" inactive "$(state coracle)"
coracle reset --yes --grace 1 >/dev/null
rm /etc/coracle/{config.yaml,manifests/*} /var/lib/coracle/import/*
dpkg --purge coracle-kubeadm coracle >/dev/null
check "a reset and a purge leave nothing" "" "$(leftovers; find /etc/coracle /etc/systemd /usr/{bin,lib/systemd} -iname '*coracle*' 2>/dev/null)"
