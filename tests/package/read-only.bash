# The .deb on a box with a read-only root; then kubeadm's package, and the removal of both.
# shellcheck source=tests/package/debian.bash
. ./debian.bash

dpkg --unpack coracle_*.deb >/dev/null
install -D -t /etc/coracle $examples/sensor-gateway/config.yaml
cp $examples/sensor-gateway/gateway.yaml /etc/coracle/manifests/
mkdir /var/lib/coracle/import
$examples/make-image /var/lib/coracle/import/busybox.tar
# As when an image is built: the service is enabled, and first starts on the box.
printf '#!/bin/sh\nexit 101\n' | install /dev/stdin /usr/sbin/policy-rc.d
dpkg --configure coracle >/dev/null 2>&1
check "the node has not run yet" "inactive import" "$(state coracle) $(ls /var/lib/coracle)"

mount --rbind /var /var
mount -o remount,bind,ro /
[[ ! -w /etc && ! -w /usr && ! -w /tmp ]] || fail "the root is still writable"
systemctl start coracle
eventually is_running gateway
eventually serves 4.5 "greenhouse: 4.5"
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
