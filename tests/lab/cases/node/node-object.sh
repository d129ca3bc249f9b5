# The Node keeps what others write, comes back after its deletion, and ends its pods by priority at a shutdown.
# alone: --no-start --config '{"shutdownGracePeriod":"20s","shutdownGracePeriodCriticalPods":"10s"}'
# beyond-upstream: upstream stays away once it is deleted, and learns of a shutdown only from logind
node() { kubectl get node lab-node -o json | jq -Scr "$1" | grep -vxE "false|null"; }
patch() { kubectl patch node lab-node --subresource=status -p "{\"status\": $1}" >&2; }
ready_is() { node "any(.status.conditions[]; .type == \"Ready\" and .status == \"$1\")"; }
LAB_NODE_FLAGS="--node-ip=fd77::1 --cloud-provider=external" lab node launch
eventually 60 ready_is True
echo "cloud: $(node '[(.spec.taints[].key | select(contains("cloud"))), .metadata.annotations["alpha.kubernetes.io/provided-node-ip"]]')"
patch '{"addresses": [{"type": "ExternalIP", "address": "192.0.2.7"}], "capacity": {"lab.test/dongle": "2"},
  "conditions": [{"type": "Custom", "status": "True"}, {"type": "Ready", "status": "Unknown"}]}'
eventually 20 node '.status.allocatable["lab.test/dongle"] == "2"'
eventually 20 ready_is True
echo "others' writes stay: $(node '.status | [([.addresses[].address] | sort), (.conditions[] | select(.type == "Custom").status)]')"

lab node stop
LAB_NODE_FLAGS=--node-ip=fd77::1 lab node launch
eventually 60 node '.status.addresses | length == 3 and all(.type != "ExternalIP")'
echo "dual stack: $(node '[.status.addresses[].address]')"

uid=$(node .metadata.uid)
kubectl delete node lab-node >&2
eventually 60 node ".metadata.uid != \"$uid\" and .spec.taints == null"
owned() { [[ $(kubectl -n kube-node-lease get lease lab-node -o jsonpath='{.metadata.ownerReferences[*].uid}') == $(node .metadata.uid) ]]; }
eventually 30 owned
echo "after its deletion the node is back, with its lease"

for class in "" system-cluster-critical; do
  apply <<YAML
apiVersion: v1
kind: Pod
metadata: {name: "pod${class:+-critical}"}
spec:
  priorityClassName: "$class"
  volumes: [{name: notes, hostPath: {path: $PWD}}]
  containers:
  - name: main
    image: "@IMAGE@"
    command: [sh, -c, "trap 'echo \$HOSTNAME told >>/notes/order; sleep 1; echo \$HOSTNAME done >>/notes/order; exit 1' TERM; sleep 999 & wait"]
    volumeMounts: [{name: notes, mountPath: /notes}]
YAML
done
ready pod
ready pod-critical
kill -PWR "$(</run/lab/node)"
finished pod-critical
finished pod
paste -sd, order
field pod '.status | [.phase, .reason, (.conditions[] | select(.type == "DisruptionTarget").reason)]'
node '.status.conditions[] | select(.type == "Ready") | [.status, .message]'
k run late --image="$IMAGE" --overrides='{"spec": {"nodeName": "lab-node"}}' >&2
finished late
field late .status.reason
