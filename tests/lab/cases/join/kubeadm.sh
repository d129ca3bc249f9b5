# Joins that are refused, killed, repeated and undone, on a box with pods of its own and beside a cluster's add-ons.
# beyond-upstream: there is no such command
# alone: --no-start
# timeout: 240
# shellcheck source=/dev/null
. "$LAB_HOME/cases/join/invite.bash"
# shellcheck source=/dev/null
. "$LAB_HOME/cases/join/outcomes.bash"
: "${token:?}"
secret=${token#*.}
pinned=(--discovery-token-ca-cert-hash "${pin:?}")
line=(10.77.0.1:6443 --token "${token:?}" "${pinned[@]}")

refused "no pin" "no pin" "$secret" 10.77.0.1:6443 --token "$token"
refused "a wrong pin" "pin does not match" "$secret" 10.77.0.1:6443 --token "$token" "${pinned[0]}" "sha256:$(openssl rand -hex 32)"
refused "a wrong token" "token is wrong" 0123456789abcdef 10.77.0.1:6443 --token abcdef.0123456789abcdef "${pinned[@]}"
refused "an unknown token" "wrong or has expired" "$secret" 10.77.0.1:6443 --token "zzzzzz.$secret" "${pinned[@]}"
refused "a token with no option" "after --token" "$secret" 10.77.0.1:6443 "$token" "${pinned[@]}"
refused "a token in place of its file" "No such file" "$secret" 10.77.0.1:6443 --token-file "$token" "${pinned[@]}"
refused "a server that is away" "cannot reach" "$secret" 10.77.0.1:6444 "${line[@]:1}"
refused "a label that no node may have" "kubectl label" "$secret" "${line[@]}" --node-label node-role.kubernetes.io/edge=
refused "an address that the box lacks" "has no address" "$secret" "${line[@]}" --node-ip 10.9.9.9
refused "a taint that is given twice" "twice" "$secret" "${line[@]}" --node-taint a=b:NoSchedule,a=c:NoSchedule
kubectl create -f - >&2 <<'YAML'
apiVersion: v1
kind: Node
metadata: {name: twin, annotations: {flannel.alpha.coreos.com/backend-type: host-gw}}
status: {conditions: [{type: Ready, status: "True"}], addresses: [{type: InternalIP, address: 10.77.0.1}]}
YAML
refused "a name that is taken" "is taken" "$secret" "${line[@]}" --node-name twin

echo "-- beside the cluster's add-ons"
mv /usr/lib/cni /usr/lib/cni-aside
# told [FILE]: joins, prints what it says of the network, and leaves. An add-on writes FILE meanwhile.
told() {
  coracle join "${line[@]}" --timeout $((3 * ${LAB_SLOW:-1})) >said 2>&1
  cat said >&2
  grep -E '^(Pods|Services)|lacks CNI' said
  [[ -z ${1:-} ]] || install -D /dev/null "/etc/cni/net.d/$1"
  coracle leave >&2
  kubectl delete node lab-node --ignore-not-found >&2
}
daemon_set() {
  apply <<<"{apiVersion: apps/v1, kind: DaemonSet, metadata: {name: $1}, spec: {selector: {matchLabels: {app: $1}},
    template: {metadata: {labels: {app: $1}}, spec: {containers: [{name: main, image: '@IMAGE@', command: [sh, -c, \"@IDLE@\"]}]}}}}"
}
told
coracle join --print-manifest | kubectl apply -f - >&2
daemon_set kube-flannel-ds
daemon_set kube-proxy
told
for name in kube-flannel-ds kube-proxy; do
  k patch daemonset $name --patch-file "$LAB_HOME/../../examples/cluster/keep-off.yaml" >&2
done
daemon_set calico-node
told 10-calico.conflist
echo "its CNI configuration is now: $(ls /etc/cni/net.d)"
k delete daemonset calico-node >&2
k delete pods --all --force >&2
echo "after leaving, the box has: $(ls /var/lib/coracle)"

echo "-- a box with applications of its own"
install -D -m 644 "$LAB_HOME/../../packaging/kubelet.yaml" /etc/coracle/kubelet.yaml
echo 'evictionHard: {memory.available: 100Mi}' >>/etc/coracle/kubelet.yaml
mkdir /etc/coracle/manifests
cat >/etc/coracle/manifests/own.yaml <<YAML
{apiVersion: v1, kind: Pod, metadata: {name: own, namespace: $NS}, spec: {containers: [{name: main, image: $IMAGE, command: [sh, -c, "$IDLE"]}]}}
YAML
cat >app.yaml <<YAML
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}}
---
{apiVersion: apps/v1, kind: Deployment, metadata: {name: app}, spec: {selector: {matchLabels: {app: app}}, template: {metadata: {labels: {app: app}},
  spec: {volumes: [{name: data, persistentVolumeClaim: {claimName: data}}], containers: [{name: main, image: $IMAGE,
    volumeMounts: [{name: data, mountPath: /data}], command: [sh, -c, "echo started >>/data/starts; $IDLE", the-app]}]}}}}
YAML
alone() { python3 -c 'import cluster, sys; cluster.start("node", sys.argv[1:], "node")' "$LAB_NODE" --config=/etc/coracle/kubelet.yaml; }
runs_own() { coracle pods | grep 'own-lab-node.*Running'; }
alone
eventually 60 runs_own
coracle apply -f app.yaml >&2
for steps in 1 2 3 4; do killed_after $steps "${line[@]}"; done
printf '\xef\xbb\xbf%s\r\n' "$token" >token
options=(--token-file token "${pinned[@]}" --node-label site=shed --node-taint edge=yes:PreferNoSchedule --offline-start)
iptables -P FORWARD DROP
coracle join 10.77.0.1:6443 "${options[@]}" | tee -a /dev/stderr | grep -E "box's|same address|^Pods|firewall|Ready" | sed 's/ drops .*//'
iptables -P FORWARD ACCEPT
echo "the Node: $(node_field lab-node '[.metadata.labels.site, .metadata.labels["coracle.io/network"], .spec.taints[].key]')"
echo "add-ons on it: $(k get pods -o name | grep -c kube-)"
in_pod_cidr() { [[ $(field own-lab-node .status.podIP) == 10.244.* ]]; }
eventually 60 in_pod_cidr
echo "the box's pod is in the cluster's range, and answers: $(k exec own-lab-node -- echo yes)"
echo "processes of its Deployment and its name server: $(pgrep -fc ' the-app$|^coracle-names')"
echo "the credentials: $(stat -c %a /var/lib/coracle/cluster) $(stat -Lc %a /var/lib/coracle/cluster/kubelet-client-current.pem)"
echo "files and command lines with the secret: $(grep -rlsF -f <(echo "$secret") /var/lib/coracle /etc/coracle /var/log/lab/node.log /proc/[0-9]*/cmdline | wc -l)"

echo "-- the same line, once the token is gone"
kubectl -n kube-system delete secret bootstrap-token-abcdef >&2
stop_node
rm token
requests=$(kubectl get csr -o name | wc -l)
coracle join 10.77.0.1:6443 "${options[@]}" | tee -a /dev/stderr | grep -E 'already|Ready'
echo "new certificate requests: $(($(kubectl get csr -o name | wc -l) - requests))"
coracle join 10.77.0.1:6443 --token "$token" "${pinned[0]}" "sha256:$(openssl rand -hex 32)" 2>&1

echo "-- leaving"
coracle leave
echo "the Node is Ready: $(node_field lab-node '.status.conditions[] | select(.type == "Ready").status')"
echo "left: $(ls -d /var/lib/coracle/{cluster,offline,offline-objects} 2>/dev/null; ip -o link | grep -E 'flannel|coracle'; nft list ruleset | grep -E 'coracle|KUBE')"
refused "an expired token" "has expired" "$secret" "${line[@]}"
alone
eventually 60 runs_own
has_started_twice() { [[ $(cat /var/lib/coracle/claims/*/*/starts | wc -l) == 2 ]]; }
eventually 60 has_started_twice
echo "the box runs alone again, and its Deployment has found its claim"
