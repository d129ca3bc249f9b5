# The Static memory policy and a topology policy bind Guaranteed pods, refuse what cannot be aligned, and tell who has what.
# alone: --config '{"cpuManagerPolicy": "static", "reservedSystemCPUs": "0", "memoryManagerPolicy": "Static", "reservedMemory": [{"numaNode": 0, "limits": {"memory": "100Mi"}}], "topologyManagerPolicy": "single-numa-node"}'
# since: 1.33, for the resize subresource
# shellcheck source=/dev/null
. "$LAB_HOME/cases/plugins/drivers.bash"
# start POD RESOURCES: past the scheduler, which would keep a pod that is too large away.
start() {
  apply <<<"{apiVersion: v1, kind: Pod, metadata: {name: $1}, spec: {nodeName: lab-node,
    containers: [{name: main, image: @IMAGE@, command: [sh, -c, \"@IDLE@\"], resources: {$2}}]}}"
  await "$1" '.status.phase != "Pending"'
  echo "$1: $(field "$1" '.status | [.phase, .reason // empty, .message // empty] | join(": ")')"
}
held() {
  pod_resources Get "$1" "$NS" | jq -c '.pod.containers[0] |
    {cpus: (.cpus // [] | length), memory: [.memory[]? | {type, size, nodes: (.topology.nodes | length)}]}'
}
start bound 'limits: {cpu: 1, memory: 64Mi}'
start burstable 'requests: {memory: 64Mi}'
start too-many-cpus 'limits: {cpu: 4096, memory: 64Mi}'
start too-much-memory 'limits: {cpu: 1m, memory: 100T}'
echo "bound holds $(held bound)"
echo "burstable holds $(held burstable)"

total=$(awk '/MemTotal/ { print $4 }' /sys/devices/system/node/node0/meminfo)
huge=$(awk '/^Hugetlb/ { print $2 }' /proc/meminfo)
offered=$(pod_resources GetAllocatableResources | jq '[.memory[] | select(.type == "memory" and .topology.nodes == [{}])][0].size')
echo "kept back on node 0: $((total - huge - offered / 1024))Ki"
kubectl get --raw /api/v1/nodes/lab-node/proxy/metrics |
  grep -E '^kubelet_((memory|cpu)_manager_pinning|topology_manager_admission_errors|cpu_manager_exclusive)' | sort

k patch pod bound --subresource resize -p '{"spec": {"containers": [{"name": "main",
  "resources": {"requests": {"memory": "96Mi"}, "limits": {"memory": "96Mi"}}}]}}' >&2
await bound 'any(.status.conditions[]; .type == "PodResizePending")'
echo "resize: $(field bound '.status.conditions[] | select(.type == "PodResizePending") | "\(.reason): \(.message)"')"

lab node kill
lab node start
eventually 60 pod_resources Get bound "$NS"
echo "after a restart, bound holds $(held bound)"
