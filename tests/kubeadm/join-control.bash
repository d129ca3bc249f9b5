# The control plane's machine, for a box that joins by `coracle join`. It does as docs/joining.md and nat.md tell a cluster's admin.
# shellcheck source=tests/kubeadm/machine.bash
. "$(dirname "$0")/machine.bash"
boot control 1 2
# The overlay is to carry the pods' traffic.
ip route delete 10.244.1.0/24
example=$HERE/../../examples/cluster
pki=/etc/kubernetes/pki

mkdir -p /etc/coracle /etc/kubernetes/konnectivity
cp "$example/egress.yaml" /etc/kubernetes/konnectivity/
cat >/etc/coracle/config.yaml <<'YAML'
network: {builtin: true, backend: vxlan, clusterSubnets: [10.244.0.0/16]}
tunnel: {konnectivity: "10.77.0.1:8132"}
YAML
CLUSTER_FIELDS='apiServer:
  extraArgs: [{name: egress-selector-config-file, value: /etc/kubernetes/konnectivity/egress.yaml}]
  extraVolumes: [{name: konnectivity, hostPath: /etc/kubernetes/konnectivity, mountPath: /etc/kubernetes/konnectivity}]'
# shellcheck source=tests/kubeadm/init.bash
. "$HERE/init.bash"

# The real server if it is on PATH, and otherwise a stand-in.
server=(/usr/bin/python3 "$LAB_HOME/drivers/konnectivity.py")
! command -v proxy-server >/dev/null || server=(proxy-server)
start_konnectivity() {
  "${server[@]}" --mode=http-connect --uds-name=/etc/kubernetes/konnectivity/server.sock --delete-existing-uds-file \
    --server-port=0 --agent-port=8132 --proxy-strategies=destHost,defaultRoute --keepalive-time=30s \
    --cluster-ca-cert=$pki/ca.crt --cluster-cert=$pki/apiserver.crt --cluster-key=$pki/apiserver.key >>/var/log/lab/konnectivity.log 2>&1 &
  konnectivity=$!
}
start_konnectivity
say "the Konnectivity server is ${server[*]}"
coracle join --print-manifest | logged kubectl apply -f -
logged kubectl -n kube-system patch daemonset kube-proxy --patch-file "$example/keep-off.yaml"
run() {
  logged kubectl run "on-$1" --image=localhost:5000/busybox:1 --port=8080 --expose \
    --overrides="{\"spec\": {\"nodeName\": \"$1\", \"terminationGracePeriodSeconds\": 1}}" \
    --command -- sh -c "echo 'hello from $1' | tee /tmp/index.html; exec httpd -f -p 8080 -h /tmp"
}
run control
eventually kubectl -n kube-system rollout status deployment/coredns --timeout=5s
touch "$SHARED/prepared"

await_file behind-nat
! timeout 1 nc -z 192.168.7.2 10250 || fail "the box can be reached from outside"
run box
logs() { [[ $(kubectl logs on-box) == "hello from box" ]]; }
eventually logs
head -c 20M /dev/urandom >/run/big
[[ $(kubectl exec -i on-box -- cat </run/big | sha256sum) == $(sha256sum </run/big) ]] || fail "exec has changed the bytes"
kubectl port-forward on-box 9090:8080 >/dev/null 2>&1 &
forwarded() { [[ $(curl -s 127.0.0.1:9090) == "hello from box" ]]; }
eventually forwarded
kill $!
[[ $(kubectl get --raw /api/v1/nodes/box/proxy/metrics/resource) == *node_cpu_usage_seconds_total* ]] || fail "no metrics"
say "behind NAT, logs, exec, port-forward and metrics work"
! kubectl get --raw /api/v1/nodes/http:box:10248/proxy/healthz 2>/dev/null || fail "the tunnel reaches another port"
kill -KILL "$konnectivity"
start_konnectivity
eventually logs
say "the tunnel reaches no other port, and is back after an outage"
touch "$SHARED/nat-done"

await_file on-the-link
reaches() { [[ $(kubectl exec "on-$1" -- timeout 5 wget -qO- "http://on-$2:8080") == "hello from $2" ]]; }
eventually reaches box control
eventually reaches control box
left=$(kubectl get pods -n kube-system --field-selector spec.nodeName=box -l k8s-app=kube-proxy -o name)
[[ -z $left ]] || fail "the box has $left"
say "with no add-on on the box, a pod on each node reaches the other by its Service name"
touch "$SHARED/link-done"
await_file box-left
