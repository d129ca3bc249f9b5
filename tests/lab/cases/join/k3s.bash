# Puts two stand-ins for k3s servers, 10.77.0.11 and .12, in front of the lab's control plane. Sets $token.
# The API server then reaches a node only through the tunnel of the server that `through` names.

K3S=/run/k3s
mkdir $K3S
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=k3s-server-ca \
  -keyout $K3S/server-ca.key -out $K3S/server-ca.crt 2>/dev/null
openssl rand -hex 16 >$K3S/agent-token
token=K10$(sha256sum <$K3S/server-ca.crt | cut -d' ' -f1)::server:$(<$K3S/agent-token)
export token

cat >$K3S/egress.yaml <<YAML
apiVersion: apiserver.k8s.io/v1beta1
kind: EgressSelectorConfiguration
egressSelections:
- name: cluster
  connection: {proxyProtocol: HTTPConnect, transport: {uds: {udsName: $K3S/egress.sock}}}
YAML
lab apiserver kill
LAB_APISERVER_FLAGS="--egress-selector-config-file=$K3S/egress.yaml --kubelet-certificate-authority=$K3S/server-ca.crt
  --endpoint-reconciler-type=none" lab apiserver start

# The rights that k3s gives this user.
{
  kubectl create clusterrole k3s-controller --verb=list,watch --resource=nodes,namespaces,networkpolicies,endpoints,pods,endpointslices
  kubectl create clusterrolebinding k3s-controller --clusterrole=k3s-controller --user=system:k3s-controller
} >&2

# servers N...: lists the servers 10.77.0.N as the cluster's.
servers() {
  local endpoints
  endpoints=$(printf '{addresses: [10.77.0.%s]},' "$@")
  kubectl -n default apply --server-side --force-conflicts -f - >&2 <<YAML
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: kubernetes, labels: {kubernetes.io/service-name: kubernetes}}
addressType: IPv4
ports: [{name: https, port: 6444}]
endpoints: [$endpoints]
YAML
}

start_server() {
  python3 -c 'import cluster, sys; cluster.start(sys.argv[1], [sys.executable, *sys.argv[2:]])' \
    "k3s-$1" "$LAB_HOME/k3s/supervisor.py" "10.77.0.$1"
  eventually 30 nc -z "10.77.0.$1" 6444
}
stop_server() { kill -KILL "$(<"/run/lab/k3s-$1")"; }
through() { ln -sfn "10.77.0.$1.sock" $K3S/egress.sock; }

for n in 11 12; do
  ip address add 10.77.0.$n/32 dev lo
  start_server $n
done
servers 11 12
through 11
rm -r /etc/kubernetes/kubelet.conf /etc/kubernetes/pki/kubelet.{crt,key} /var/lib/kubelet/config.yaml /opt/cni
