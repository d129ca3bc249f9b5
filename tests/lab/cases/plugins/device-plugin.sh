# A device plugin's devices are counted, chosen with its advice, granted and listed, and stay assigned through a kill.
# alone: --config '{"nodeStatusUpdateFrequency": "1s"}'
# timeout: 240
# shellcheck source=/dev/null
. "$LAB_HOME/cases/plugins/drivers.bash"
health() { printf '%s\n' "$@" >health.new && mv health.new health; }
counts='.status | [.capacity["lab.test/widget"], .allocatable["lab.test/widget"]]'
await_counts() { eventually 60 node_holds "$counts == [\"$1\", \"$2\"]"; }
health {a,b,c,d,e}" Healthy" "f Unhealthy"
echo v7 >firmware
driver device_plugin
await_counts 6 5
echo "capacity and allocatable: $(node_field "$counts")"
echo "allocatable, by the socket: $(pod_resources GetAllocatableResources | jq -c '[.devices[].ids[]] | sort')"

# start POD COUNT [INIT-CONTAINER'S COUNT]
start() {
  apply <<YAML
apiVersion: v1
kind: Pod
metadata: {name: $1}
spec:
  nodeName: lab-node
  volumes: [{name: scratch, emptyDir: {}}]
  initContainers: [{name: init, image: "@IMAGE@", command: [env], resources: {limits: {lab.test/widget: ${3:-0}}}}]
  containers:
  - name: main
    image: @IMAGE@
    command: [sh, -c, "trap 'exit 0' TERM; until rm /scratch/quit 2>/dev/null; do sleep 0.2; done"]
    resources: {limits: {lab.test/widget: $2}}
    volumeMounts: [{name: scratch, mountPath: /scratch}]
YAML
}
widgets() { k exec "$1" -c main -- env | sed -n "s,^WIDGETS=,,p"; }
start reuser 5 1
ready reuser
echo "an init container's device is used again: $(k logs reuser -c init | grep ^WIDGETS=), then $(widgets reuser)"
k delete pod reuser >&2
start first 2
ready first
k exec -i first -c main -- sh <<'SH'
echo "it has: $WIDGETS, $(echo /dev/widget-*), $(head -c 3 /dev/widget-d | wc -c) bytes read, firmware $(cat /firmware)"
SH
echo "PreStartContainer: $(last PreStartContainer '.ids | sort')"

lab node kill
lab node start
await_counts 6 5
start second 1
ready second
echo "after a kill, the next pod has: $(widgets second)"
held='{name, containers: [.containers[] | {name, devices: [.devices[]? | "\(.resource)=\(.ids[])"] | sort}]}'
echo "List: $(pod_resources List | jq -c "[.pods[] | $held] | sort_by(.name)")"
echo "Get: $(pod_resources Get second "$NS" | jq -c ".pod | $held")"

start greedy 3
finished greedy
echo "too many: $(field greedy '.status | "\(.reason): \(.message)"')"
touch fail.Allocate
start unlucky 1
finished unlucky
echo "when Allocate fails: $(field unlucky '.status | [.reason, (.message | contains("told to fail"))]')"
rm fail.Allocate
k delete pod second greedy unlucky >&2

# Whether the pod of an interrupted call runs depends on who is back first, the plugin or the pod.
kill_during Allocate start cut-short 1
await_counts 6 5
k delete pod cut-short >&2
start rest 3
ready rest
echo "after a kill during Allocate, nothing is lost: $(widgets rest)"
echo "the first pod still has: $(widgets first)"

health {a,b,c,d}" Healthy" {e,f}" Unhealthy"
await_counts 6 4
kill_driver device_plugin
await_counts 6 0
echo "with the plugin gone: $(node_field "$counts")"
