# The control plane's machine. Its pods are on a CNI bridge.
# shellcheck source=tests/kubeadm/machine.bash
. "$(dirname "$0")/machine.bash"
boot control 1 2

mkdir -p /etc/cni/net.d
cat >/etc/cni/net.d/10-pods.conflist <<'JSON'
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true,
  "hairpinMode": true, "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}}]}
JSON
# shellcheck source=tests/kubeadm/init.bash
. "$HERE/init.bash"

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
