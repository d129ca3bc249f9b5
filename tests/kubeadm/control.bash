# The control plane's machine. Its pods are on a CNI bridge.
# shellcheck source=tests/kubeadm/machine.bash
. "$(dirname "$0")/machine.bash"
boot control 1 2
python3 "$HERE/push_images.py"

mkdir -p /etc/cni/net.d /run/patches
cat >/etc/cni/net.d/10-pods.conflist <<'JSON'
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true,
  "hairpinMode": true, "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}}]}
JSON
# Debian's etcd is older than /livez and /readyz.
cat >/run/patches/etcd.yaml <<'YAML'
spec:
  containers:
  - name: etcd
    livenessProbe: {httpGet: {path: /health}}
    readinessProbe: {httpGet: {path: /health}}
    startupProbe: {httpGet: {path: /health}}
YAML
cat >/run/cluster.yaml <<YAML
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
nodeRegistration: {criSocket: "$SOCKET", ignorePreflightErrors: [$IGNORED]}
patches: {directory: /run/patches}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.34.3
imageRepository: localhost:5000
networking: {podSubnet: 10.244.0.0/16}
etcd: {local: {imageTag: 3.4.23}}
dns: {imageTag: v1.8.4}
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
failSwapOn: false
evictionHard: {memory.available: 100Mi}
imageGCHighThresholdPercent: 100
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: nftables
# Zero leaves the machine-wide connection tracking settings alone.
conntrack: {maxPerCore: 0, min: 0, tcpCloseWaitTimeout: 0s, tcpEstablishedTimeout: 0s}
YAML

# As after installing the package: the node runs, and waits for its configuration.
systemctl start kubelet
logged kubeadm init --config /run/cluster.yaml
say "kubeadm init is done"
grep -q kubelet-client-current.pem /etc/kubernetes/kubelet.conf || fail "kubeadm did not find the rotating certificate"
kubeadm token create --print-join-command >"$SHARED/join.new"
mv "$SHARED"/join{.new,}

# This CoreDNS is older than the cache's "disable" option.
kubectl -n kube-system get configmap coredns -o yaml | sed '/^ *disable /d' | logged kubectl replace -f -
logged kubectl -n kube-system delete pods -l k8s-app=kube-dns --wait=false
await_file joined
eventually kubectl wait --for=condition=Ready node/control node/worker --timeout=5s
for part in daemonset/kube-proxy deployment/coredns; do
  eventually kubectl -n kube-system rollout status $part --timeout=5s
done
eventually kubectl -n kube-system wait --for=condition=Ready --timeout=5s pod/{etcd,kube-{apiserver,controller-manager,scheduler}}-control
say "both nodes, the static pods, kube-proxy and CoreDNS are ready"

for node in control worker; do
  logged kubectl run "on-$node" --image=localhost:5000/busybox:1 --port=8080 --expose \
    --overrides="{\"spec\": {\"nodeName\": \"$node\", \"terminationGracePeriodSeconds\": 1}}" \
    --command -- sh -c "echo 'hello from $node' >/tmp/index.html; exec httpd -f -p 8080 -h /tmp"
done
reaches() { [[ $(kubectl exec "on-$1" -- timeout 5 wget -qO- "http://on-$2:8080") == "hello from $2" ]]; }
eventually reaches control worker
eventually reaches worker control
say "a pod on each node reaches the other by its Service name"

logged kubectl drain worker --ignore-daemonsets --force --timeout=60s
left=$(kubectl get pods -A --field-selector spec.nodeName=worker -o jsonpath='{.items[*].metadata.generateName}')
[[ $left == kube-proxy- ]] || fail "after the drain the worker has: $left"
say "the drain left only kube-proxy"
touch "$SHARED/drained"
await_file worker-reset
logged kubectl delete node worker
reset
touch "$SHARED/control-reset"
