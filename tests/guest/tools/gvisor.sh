# On gVisor's own network stack and cgroup v2, a pod of two containers has its network, a volume, logs, exec and limits.
# beyond-upstream: the lab's containerd has no handler for gVisor
# alone: --bare
# shellcheck source=/dev/null disable=SC2016
. "$LAB_HOME/cases/standalone/standalone.bash"
import_image
mkdir -p pods /etc/coracle
echo "runtimeHandlers: {runsc: {path: $(command -v runsc), args: [--platform=ptrace]}}" >/etc/coracle/config.yaml
cat >pods/pair.yaml <<YAML
apiVersion: v1
kind: Pod
metadata: {name: pair}
spec:
  runtimeClassName: runsc
  terminationGracePeriodSeconds: 1
  volumes: [{name: shared, emptyDir: {}}]
  containers:
  - name: web
    image: "$IMAGE"
    command: [httpd, -f, -p, "8080", -h, /shared]
    resources: {limits: {memory: 200Mi}}
    volumeMounts: [{name: shared, mountPath: /shared}]
  - name: side
    image: "$IMAGE"
    command: [sh, -c, "echo served >/shared/index.html; until wget -qO- 127.0.0.1:8080 2>/dev/null; do sleep 1; done; sleep 86400"]
    resources: {limits: {memory: 100Mi}}
    volumeMounts: [{name: shared, mountPath: /shared}]
YAML
start_node() {
  "$LAB_NODE" --pod-manifest-path="$PWD/pods" --hostname-override=box >>/var/log/node.log 2>&1 &
  node=$!
}
pod() { curl -sf --unix-socket /run/coracle/node.sock http://node/pods | jq -r ".items[0].status | $1"; }
is_running() { [[ $(pod .phase) == Running ]]; }
has_logged() { grep -q served /var/log/pods/*/side/0.log; }

start_node
eventually 60 has_logged
echo "over loopback: $(coracle logs pair-box -c side)"
echo "from the node: $(curl -s "$(pod .podIP):8080")"
kill -KILL "$node"
wait "$node" 2>/dev/null
start_node
eventually 60 is_running
coracle exec pair-box -c web -- sh -c 'dmesg | grep -o "Starting gVisor"; grep MemTotal /proc/meminfo' | xargs
echo "after a kill of the node: $(curl -s "$(pod .podIP):8080"), $(pod '[.containerStatuses[].restartCount] | add') restarts"

rm pods/pair.yaml
nothing_left() { ! pgrep -f '^runsc-|runsc .* wait' && [[ -z $(find /run/netns /run/coracle/{sandboxes,containers} -mindepth 1) ]]; }
eventually 60 nothing_left
echo "nothing is left"
