# The service that `coracle join` writes for a bare binary, under systemd, and what `coracle leave` makes of it.
# The box is as a join leaves it that loses power after storing the membership. Its cluster is away.
# shellcheck source=tests/package/box.bash
. ./box.bash

tar -x -f coracle-*.tar.gz -O --wildcards '*/bin/coracle' >/usr/local/bin/coracle
chmod +x /usr/local/bin/coracle
printf '[Service]\nExecStart=/bin/sleep 1d\n[Install]\nWantedBy=multi-user.target\n' >/etc/systemd/system/k3s-agent.service
printf '#!/bin/sh\nsystemctl stop k3s-agent\n' | install /dev/stdin /usr/local/bin/k3s-killall.sh
systemctl enable --quiet --now k3s-agent

folder=/var/lib/coracle/cluster
mkdir $folder
pem=$folder/kubelet-client-current.pem
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=system:node:box -keyout - -out - >$pem 2>/dev/null
echo "{current-context: c, contexts: [{name: c, context: {cluster: c, user: c}}],
  clusters: [{name: c, cluster: {server: 'https://127.0.0.1:6443', certificate-authority: $pem}}],
  users: [{name: c, user: {client-certificate: $pem, client-key: $pem}}]}" >$folder/kubeconfig
echo '{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, failSwapOn: false}' >$folder/kubelet.yaml
touch $folder/earlier-agent
cat >$folder/membership.json <<'JSON'
{"version": 1, "data": {"server": "127.0.0.1:6443", "pins": [], "ranAlone": false,
  "node": {"name": "box", "addresses": [], "labels": {}, "taints": [], "offlineStart": false},
  "cluster": {"kubeadm": {"network": {"services": false, "policy": false, "podRanges": []}}}}}
JSON

states() { for verb in is-enabled is-active; do systemctl $verb "$1" 2>/dev/null || true; done | xargs; }
said=$(coracle join --timeout 1 2>&1) || true
echo "$said"
check "join says that the node keeps trying" 1 "$(grep -c 'has joined, but is not Ready' <<<"$said")"
check "k3s's agent is retired" "disabled inactive" "$(states k3s-agent)"
check "the node's service runs, and will after a boot" "enabled active" "$(states coracle)"
eventually coracle pods
check "as the cluster's node" 1 "$(journalctl -u coracle | grep -c 'the node has started.*box')"
coracle leave
check "leave removes the service" "" "$(find /etc/systemd/system -name 'coracle*')"
check "and all else" "" "$(leftovers | grep -v /var/lib/coracle/images/ || true)"
