# A pod that keeps growing is evicted before the OOM killer has to choose, and a Guaranteed pod and the node go on.
# alone: --no-start
# timeout: 200
# The pods' cgroup is capped at 500 MiB, and the pod stops growing at 600 MiB.
reserved=$(awk '/^MemTotal/ { print $2 - 500 * 1024 }' /proc/meminfo)Ki
jq --arg reserved "$reserved" '. + {systemReserved: {memory: $reserved}, evictionHard: {"memory.available": "250Mi"},
  evictionPressureTransitionPeriod: "10s", nodeStatusUpdateFrequency: "1s"}' /var/lib/kubelet/config.yaml >config.yaml
cp config.yaml /var/lib/kubelet/
lab node start
# start POD RESOURCES SCRIPT
start() {
  apply <<YAML
apiVersion: v1
kind: Pod
metadata: {name: $1}
spec:
  nodeName: lab-node
  containers: [{name: main, image: "@IMAGE@", command: [sh, -c, "$3"], resources: $2}]
YAML
}
# dd fills its buffer, and then waits for a reader that never reads.
hold() { echo "dd if=/dev/zero bs=$1M count=1 2>/dev/null | sleep 600 &"; }
start steady '{limits: {cpu: 200m, memory: 120Mi}}' "$(hold 80) $IDLE"
ready steady
pressure() { kubectl get node lab-node -o json | jq -r '.status.conditions[] | select(.type == "MemoryPressure") | "\(.status) \(.reason)"'; }
pressure_is() { [[ $(pressure) == "$1"* ]]; }
echo "pressure at first: $(pressure)"
start growing '{requests: {memory: 10Mi}}' "trap 'exit 1' TERM; for n in \`seq 60\`; do $(hold 10) sleep 0.6; done; wait"
finished growing
echo "growing: $(field growing '.status | [.phase, .reason, (.conditions[] | select(.type == "DisruptionTarget").reason)] | join(", ")')"
echo "message: $(field growing .status.message | sed -E 's/(available:|using) [0-9]+[KM]i/\1 N/g')"
eventually 30 pressure_is True
echo "pressure: $(pressure)"
start best-effort '{}' true
finished best-effort
echo "a new BestEffort pod: $(field best-effort '"\(.status.phase), \(.status.reason)"')"
eventually 60 pressure_is False
echo "pressure afterwards: $(pressure)"
echo "steady: $(field steady '"\(.status.phase), restarts \(.status.containerStatuses[0].restartCount)"')"
echo "times that the pods' cgroup was full: $(cat /sys/fs/cgroup/{memory/kubepods/memory.failcnt,kubepods/memory.events.local} 2>/dev/null |
  awk 'NF == 1 || $1 == "max" { print $NF }')"
