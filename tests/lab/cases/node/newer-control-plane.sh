# Behind a stand-in for 1.37, the node declares features and does what each promises, and reads that API's newer fields.
# beyond-upstream: these came after 1.34
# alone: --no-start --gates MutableCSINodeAllocatableCount
# since: 1.34, for a pod's own resources
# timeout: 240
# shellcheck source=/dev/null
. "$LAB_HOME/cases/resources/cgroup.bash"
# shellcheck source=/dev/null
. "$LAB_HOME/cases/plugins/drivers.bash"
python3 "$LAB_HOME/cases/node/newer_api.py" >&2 &
eventually 30 curl -sf http://127.0.0.1:28080/version
conf=$(jq '.clusters[0].cluster = {server: "http://127.0.0.1:28080"} | .users[0].user = {}' /etc/kubernetes/kubelet.conf)
echo "$conf" >/etc/kubernetes/kubelet.conf
lab node start
# sent PATH JQ: the latest such part of a write to a path that ends so.
sent() { jq -scSe --arg path "$1" "map(select(.path | endswith(\$path)).body | $2 | values) | last" sent; }
echo "declared: $(sent /nodes .status.declaredFeatures)"

# container NAME MARK [FIELDS]
container() { echo "{name: $1, image: '@IMAGE@', command: [sh, -c, \"@IDLE@\"], env: [{name: MARK, value: '@NS@/$2'}], ${3:-}}"; }
certificate() { echo "{\"podCertificate\": {\"signerName\": \"lab.test/id\", \"keyType\": \"$1\", \"credentialBundlePath\": \"$1\", \"userAnnotations\": {\"lab.test/for\": \"web\"}}}"; }
kinds=(ED25519 ECDSAP256 ECDSAP384 ECDSAP521 RSA3072)
sources=$(for kind in "${kinds[@]}"; do certificate "$kind"; done | paste -sd,)
apply <<YAML
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {name: vault.lab.test, annotations: {newer: '{"spec": {"serviceAccountTokenInSecrets": true}}'}}
spec: {volumeLifecycleModes: [Ephemeral], tokenRequests: [{audience: vault}], nodeAllocatableUpdatePeriodSeconds: 10}
---
apiVersion: v1
kind: Pod
metadata: {name: id, annotations: {newer: '{"spec": {"volumes": [{"projected": {"sources": [$sources]}}]}}'}}
spec:
  volumes: [{name: id, projected: {sources: [{}, {}, {}, {}, {}]}}, {name: keys, csi: {driver: vault.lab.test}}]
  containers: [$(container main id 'volumeMounts: [{name: id, mountPath: /id}, {name: keys, mountPath: /keys}]')]
---
apiVersion: v1
kind: Pod
metadata: {name: whole}
spec:
  resources: {requests: {cpu: 20m, memory: 32Mi}, limits: {cpu: 200m, memory: 64Mi}}
  containers: [$(container main whole)]
---
apiVersion: v1
kind: Pod
metadata: {name: slow}
spec:
  initContainers: [$(container init slow 'resources: {requests: {memory: 16Mi}, limits: {memory: 32Mi}}')]
  containers: [$(container main later)]
YAML
driver csi vault.lab.test
limit_is() { [[ $(kubectl get csinode lab-node -o 'jsonpath={.spec.drivers[0].allocatable.count}') == "$1" ]]; }
eventually 60 limit_is 12
echo 7 >most-volumes
ready id
for kind in "${kinds[@]}"; do
  k exec id -- cat "/id/$kind" >"$kind"
  [[ $(openssl pkey -in "$kind" -pubout) == "$(openssl x509 -in "$kind" -noout -pubkey)" ]] &&
    echo "$kind: $(openssl pkey -in "$kind" -noout -text | head -1), certified"
done
echo "asked with: $(sent /podcertificaterequests .spec.unverifiedUserAnnotations)"
echo "CSI tokens: $(last NodePublishVolume '{secrets: .secrets | keys, context}')"

ready whole
front=(kubectl --kubeconfig /etc/kubernetes/kubelet.conf --namespace "$NS")
echo "exec by WebSocket: $(echo typed | "${front[@]}" exec -i whole -- sh -c 'cat; exit 3'), exit $?"
k exec whole -- sh -c 'echo served >/tmp/page; httpd -p 80 -h /tmp >/dev/null 2>&1'
"${front[@]}" port-forward whole 28081:80 >&2 &
eventually 30 curl -sf http://127.0.0.1:28081/page
echo "port-forward by WebSocket: $(curl -s http://127.0.0.1:28081/page)"

edit() { k annotate --overwrite pod "$1" "newer={\"spec\": $2}" >&2; }
await slow '.status.initContainerStatuses[0].state.running != null'
edit slow '{"initContainers": [{"resources": {"limits": {"memory": "48Mi"}}}]}'
await slow '.status.initContainerStatuses[0].resources.limits.memory == "48Mi"'
echo "init container: $(container_limits slow), restarts $(field slow '.status.initContainerStatuses[0].restartCount')"

report() { echo "$1: pod $(pod_limits whole); container $(container_limits whole); $(sent whole/status .status.allocatedResources) $(sent whole/status .status.resources)"; }
condition() { await whole "any(.status.conditions[]; .type == \"$1\" and .reason == \"$2\")"; }
report "at first"
edit whole '{"resources": {"requests": {"cpu": "50m"}, "limits": {"cpu": "400m", "memory": "128Mi"}}}'
eventually 30 sent whole/status '.status.resources.limits.memory == "128Mi"'
report grown
edit whole '{"resources": {"requests": {"cpu": "1k"}, "limits": {"cpu": "1k"}}}'
condition PodResizePending Infeasible
report "too large"

eventually 60 limit_is 7
echo "the CSI driver's new limit is in the CSINode"
is_renewed() { [[ $(k exec id -- cat /id/ED25519) == *CERTIFICATE* && $(k exec id -- cat /id/ED25519) != "$(<ED25519)" ]]; }
eventually 60 is_renewed
echo "the certificate is renewed"

lab node kill
lab node start
k exec whole -- sh -c 'head -c 20000000 /dev/zero >/dev/shm/ballast'
condition PodResizePending Infeasible
report "after a restart of the node"
edit whole '{"resources": {"requests": {"memory": "8Mi"}, "limits": {"memory": "12Mi"}}}'
condition PodResizeInProgress Error
report "below what it uses"
