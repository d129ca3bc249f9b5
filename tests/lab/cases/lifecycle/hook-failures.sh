# A postStart hook that fails kills its container, a preStop hook that fails holds up nothing, and a failing pod can be deleted.
pod() {
  apply <<YAML
{apiVersion: v1, kind: Pod, metadata: {name: $1}, spec: {restartPolicy: $2, containers: [{name: main, image: "@IMAGE@",
  command: [sh, -c, "trap 'exit 5' TERM; touch /tmp/up; sleep 86400 & wait"], lifecycle: {$3}}]}}
YAML
}
warned() { k get events --field-selector "involvedObject.name=$1,reason=$2,type=Warning" -o name | grep -q .; }
failing='exec: {command: [sh, -c, "until [ -e /tmp/up ]; do sleep 0.1; done; exit 1"]}'
pod once Never "postStart: {$failing}"
pod again Always "postStart: {$failing}"
pod leaving Always "preStop: {$failing}"

finished once
eventually 30 warned once FailedPostStartHook
echo "once: $(field once '.status | "\(.phase) exit=\(.containerStatuses[0].state.terminated.exitCode)"'), FailedPostStartHook"
await again '.status.containerStatuses[0].restartCount > 0'
echo "again: restarted, ready=$(field again '.status.containerStatuses[0].ready')"
ready leaving
k delete pod again leaving --wait=false >&2
eventually 60 k wait --for=delete pod/again pod/leaving --timeout=0
eventually 30 warned leaving FailedPreStopHook
echo "both deleted, FailedPreStopHook"
