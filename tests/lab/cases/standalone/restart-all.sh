# RestartAllContainers runs a pod again from its first init container, in the same sandbox, whenever the node is killed.
# beyond-upstream: the action came with 1.35
# alone: --bare
# shellcheck source=/dev/null
. "$LAB_HOME/cases/standalone/standalone.bash"
import_image
# container NAME SCRIPT [FIELDS]: each notes its start.
container() { echo "{name: $1, image: '$IMAGE', command: [sh, -c, 'echo $1 >>/work/starts; $2'], volumeMounts: [{name: work, mountPath: /work}], ${3:-}}"; }
# Exits with the code that is put in the file of its name.
obey() { echo "until test -s /work/$1; do sleep 0.1; done; read code </work/$1; rm /work/$1; exit \$code"; }
on_88='restartPolicyRules: [{action: RestartAllContainers, exitCodes: {operator: In, values: [88]}}]'
mkdir manifests
cat >manifests/job.yaml <<YAML
apiVersion: v1
kind: Pod
metadata: {name: job}
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  volumes: [{name: work, hostPath: {path: $PWD}}]
  initContainers:
  - $(container setup 'hostname -i >>/work/addresses')
  - $(container watcher "$(obey watcher)" "restartPolicy: Always, $on_88, startupProbe: {exec: {command: ['true']}, periodSeconds: 1}")
  containers:
  - $(container main "$(obey main)" "restartPolicy: Never, $on_88")
YAML
start_node() {
  "$LAB_NODE" --pod-manifest-path "$PWD/manifests" >&2 &
  node=$!
}
status() { curl -sf --unix-socket /run/coracle/node.sock http://node/pods | jq -ce ".items[0].status | $1"; }
restarting='(.conditions[] | select(.type == "AllContainersRestarting") | [.status, .reason])'
counts='[(.initContainerStatuses + .containerStatuses)[].restartCount]'
# runs_for COUNT LABEL: waits until the main container runs after that many restarts.
runs_for() {
  eventually 60 status ".containerStatuses[0] | .restartCount == $1 and .state.running != null"
  eventually 30 grep -q main starts
  echo "$2: started $(xargs <starts); $(status "[.phase, $counts, $restarting]")"
  : >starts
}
start_node
runs_for 0 "at first"

echo 88 >watcher
eventually 30 status "$restarting == [\"True\", \"RestartAllContainersStarted\"]"
kill -9 $node
wait $node
start_node
runs_for 1 "the sidecar asks, and the node is killed"

kill -9 $node
wait $node
echo 88 >main
eventually 30 test ! -e main
start_node
runs_for 2 "the main container asks while the node is away"
echo "its last exit: $(status '.containerStatuses[0].lastState.terminated.exitCode'); addresses: $(sort -u addresses | wc -l)"

echo 3 >main
eventually 60 status '.phase == "Failed"'
echo "another exit code: $(status "[.phase, $counts, $restarting]")"
