# A box that ran k3s's agent moves over with one line, and does the agent's duties for two stand-in servers.
# beyond-upstream: the kubelet cannot join k3s
# alone: --no-start
# timeout: 300
for part in join/k3s join/outcomes services/net; do
  # shellcheck source=/dev/null
  . "$LAB_HOME/cases/$part.bash"
done
secret=$(<"${K3S:?}/agent-token")
url=https://10.77.0.11:6444

refused "no pin" "no pin" "$secret" $url --token "$secret"
refused "a wrong pin" "does not match" "$secret" $url --token "K10$(openssl rand -hex 32)::node:$secret"
refused "a wrong token" "wrong or has expired" "$secret" $url --token "${token:?}0"
refused "an expired token" "wrong or has expired" 0123456789abcdef $url --token "${token%%:*}::abcdef.0123456789abcdef"
echo 3600 >"${K3S:?}/skew"
refused "a wrong clock" "clock says" "$secret" $url --token "$token"
rm "$K3S/skew"
echo theirs >"$K3S/lab-node.node-password"
refused "a name that is taken" "is taken" "$secret" $url --token "$token"

echo "-- a join that is killed keeps its password, here with a bootstrap token and an older server"
kubeadm token create abcdef.0123456789abcdef >&2
short=("$url" --token "${token%%:*}::abcdef.0123456789abcdef" --node-name first)
touch "$K3S/legacy"
killed_after 4 "${short[@]}"
rm -f /var/lib/coracle/cluster/membership.json
coracle join "${short[@]}" | tee -a /dev/stderr | tail -n 1
rm "$K3S/legacy"
coracle leave >&2
kubectl delete node first >&2

echo "-- moving over from k3s's agent"
agent=/var/lib/rancher/k3s/agent
mkdir -p $agent/images /etc/rancher/{node,k3s}
echo kept | tee /etc/rancher/node/password >"$K3S/shed-1a2b.node-password"
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /O=system:nodes/CN=system:node:shed-1a2b \
  -keyout $agent/client-kubelet.key -out $agent/client-kubelet.crt 2>/dev/null
cp "$K3S/server-ca.crt" $agent/
# The agent still has the node's port, and its installer's script stops it.
nc -lk 10250 >/dev/null &
printf '#!/bin/sh\nkill %s\n' $! | install -D /dev/stdin bin/k3s-killall.sh
PATH=$PWD/bin:$PATH
echo '{mirrors: {mirrored.test: {endpoint: ["http://localhost:5000"]}}}' >/etc/rancher/k3s/registries.yaml
"$LAB_HOME/../../examples/make-image" $agent/images/busybox.tar >&2
echo $((15 * ${LAB_SLOW:-1})) >"$K3S/lifetime"
K3S_URL=$url K3S_TOKEN=$token coracle join | tee -a /dev/stderr | grep -E '^(Checked|Verified|Pods|Stopped|Node)'
rm "$K3S/lifetime"
echo "the Node: $(node_field shed-1a2b '[.status.addresses[].address, .metadata.annotations["flannel.alpha.coreos.com/backend-type"], .spec.taints]')"
# From here on only the node's certificate gets it new ones.
echo rotated >"$K3S/agent-token"

server a 'app: web'
server client 'app: client'
mkdir -p /var/lib/rancher/k3s/storage/data
apply <<'YAML'
{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {clusterIP: 10.96.7.7, selector: {app: web}, ports: [{port: 80, targetPort: web}]}}
---
apiVersion: v1
kind: Pod
metadata: {name: svclb}
spec:
  securityContext: {sysctls: [{name: net.ipv4.ip_forward, value: "1"}]}
  containers:
  - name: main
    image: mirrored.test/busybox:1
    command: [sh, -c, "cp /proc/sys/net/ipv4/ip_forward /tmp/index.html; httpd -p 8088 -h /tmp; @IDLE@"]
    ports: [{containerPort: 8088, hostPort: 8088}]
    securityContext: {capabilities: {add: [NET_ADMIN]}}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: local-path}
spec:
  capacity: {storage: 1Mi}
  accessModes: [ReadWriteOnce]
  local: {path: /var/lib/rancher/k3s/storage/data}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [shed-1a2b]}]}]}}
---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data}, spec: {volumeName: local-path, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}}
---
apiVersion: v1
kind: Pod
metadata: {name: writer}
spec:
  volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]
  containers:
  - name: main
    image: localhost/coracle-busybox:1
    imagePullPolicy: Never
    command: [sh, -c, "echo written | tee /data/file; @IDLE@"]
    volumeMounts: [{name: data, mountPath: /data}]
YAML
for pod in a client svclb writer; do ready $pod; done
echo "a pod like ServiceLB's, from registries.yaml's mirror: $(becomes node 10.77.0.1:8088 1)"
echo "a local-path volume, and an image from the air-gap folder: $(</var/lib/rancher/k3s/storage/data/file)"
echo "through the Service: $(becomes client 10.96.7.7:80 a)"
apply <<<'{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: closed}, spec: {podSelector: {matchLabels: {app: web}}}}'
is_shut_out() { ! answers client 10.96.7.7:80 a; }
eventually 30 is_shut_out
echo "a policy shuts the client out"

echo "-- the tunnels"
for n in 11 12; do
  through $n
  echo "logs through server $n: $(k logs writer)"
done
echo "the cluster's domain: $(k exec a -- cat /etc/resolv.conf | awk '/^search/ {print $2}')"
head -c 20M /dev/urandom >big
[[ $(k exec -i a -- sh -c 'sleep 1; cat' <big | sha256sum) == $(sha256sum <big) ]] && echo "20 MiB come back whole"
echo "metrics: $(kubectl get --raw /api/v1/nodes/shed-1a2b/proxy/metrics/resource | grep -c '^node_memory_working_set_bytes')"
kubectl get --raw /api/v1/nodes/http:shed-1a2b:10248/proxy/healthz >&2 || grep -o 'the node.s tunnel may not reach.*' /var/log/lab/k3s-12.log | sort -u

renewed() { [[ $(grep -c 'the node has a new .* certificate' /var/log/coracle.log) -ge 4 ]]; }
eventually 60 renewed
echo "certificates that last a day more: $(for file in /var/lib/coracle/cluster/*.pem; do openssl x509 -checkend 86400 -in "$file"; done | grep -c 'will not')"

echo "-- the server of the join line is lost, and the node starts again without it"
stop_server 11
k delete pod svclb --timeout=60s
stop_node
K3S_URL=$url K3S_TOKEN=$token coracle join | tail -n 1
eventually 30 k logs writer
echo "doctor: $(coracle doctor | awk '/ API server  | rights  / {print $1}' | xargs)"
echo "-- both servers are lost, and one comes back with another domain"
stop_server 12
echo '{"ClusterDomain": "new.test"}' >"$K3S/config.json"
start_server 11
through 11
has_new_domain() { kubectl get --raw /api/v1/nodes/shed-1a2b/proxy/configz | grep new.test; }
eventually 60 has_new_domain
echo "logs: $(k logs writer), restarts: $(field writer '.status.containerStatuses[0].restartCount')"
echo "-- the servers' own addresses cannot be reached, as behind a forwarded port"
ip route add unreachable 10.77.0.13
lists_only() { [[ $(jq -c .data /var/lib/coracle/cluster/servers.json) == "[\"10.77.0.$1:6444\"]" ]]; }
servers 13
eventually 30 lists_only 13
stop_node
coracle join >&2
eventually 30 k logs writer
echo "the tunnel goes to the address of the join line"

coracle leave >&2
echo "after leaving: $(cat /var/lib/rancher/k3s/storage/data/file /etc/rancher/node/password | xargs), $(ls /var/lib/coracle)"
