# A resize that does not fit waits for room, a critical pod makes its own, and a pod's own limits bind its containers.
# alone:
# since: 1.34, for a pod's own resources
# shellcheck source=/dev/null
. "$LAB_HOME/cases/resources/cgroup.bash"
# Like most programs that are cut short, these end with an error.
IDLE=${IDLE/exit 0/exit 1}
all=$(($(kubectl get node lab-node -o 'jsonpath={.status.allocatable.cpu}') * 1000))
# start POD MILLICORES [FIELDS]
start() {
  apply <<<"{apiVersion: v1, kind: Pod, metadata: {name: $1}, spec: {nodeName: lab-node, containers: [{name: main, image: @IMAGE@,
    command: [sh, -c, \"@IDLE@\"], env: [{name: MARK, value: @NS@/$1}], resources: {requests: {cpu: ${2}m}}}], ${3:-}}}"
  ready "$1"
}
pending() { field grower '[.status.conditions[] | select(.type == "PodResizePending").reason][0]'; }
start grower 100
start blocker $((all - 200))
k patch pod grower --subresource=resize -p '{"spec": {"containers": [{"name": "main", "resources": {"requests": {"cpu": "500m"}}}]}}' >&2
await grower 'any(.status.conditions[]; .type == "PodResizePending")'
echo "no room: $(pending), allocated $(field grower '.status.containerStatuses[0].allocatedResources.cpu')"
k delete pod blocker >&2
await grower '.status.containerStatuses[0].resources.requests.cpu == "500m" and all(.status.conditions[]; .type != "PodResizePending")'
echo "room: allocated $(field grower '.status.containerStatuses[0] | "\(.allocatedResources.cpu), restarts \(.restartCount)"')"

start bystander 10
start critical $((all - 100)) 'priorityClassName: system-node-critical'
finished grower
echo "preempted: $(field grower '.status | [.phase, .reason, (.conditions[] | select(.type == "DisruptionTarget").reason)] | join(", ")')"
echo "bystander: $(field bystander .status.phase)"

start capped 10 'resources: {limits: {cpu: 300m, memory: 80Mi}}'
echo "pod-level limits: container $(container_limits capped); pod $(pod_limits capped)"
