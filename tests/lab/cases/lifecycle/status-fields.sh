# The status has each field that upstream's has, what others add to it stays, and what they falsify is put right.
# since: 1.34, for observedGeneration
apply <<'YAML'
apiVersion: v1
kind: Pod
metadata: {name: full}
spec:
  automountServiceAccountToken: false
  volumes: [{name: work, emptyDir: {}}]
  initContainers: [{name: init, image: "@IMAGE@", command: ["true"]}]
  containers:
  - name: main
    image: @IMAGE@
    command: [sh, -c, "until [ -e /work/end ]; do sleep 0.2; done"]
    resources: {requests: {cpu: 10m}, limits: {memory: 32Mi}}
    volumeMounts: [{name: work, mountPath: /work}, {name: work, mountPath: /view, readOnly: true}]
  restartPolicy: Never
YAML
conditions() { field full '.status.conditions | sort_by(.type) | map("\(.type)=\(.status)/\(.reason // "-")/\(.observedGeneration)") | join(" ")'; }
ready full
field full '.status | (keys | join(" ")), ((.initContainerStatuses + .containerStatuses)[]
  | del(.user) | (.containerID, .imageID, .state[][]) |= type)'
conditions
k patch pod full --subresource=status -p '{"status": {"conditions": [
  {"type": "lab.test/note", "status": "True", "reason": "Kept"}, {"type": "Ready", "status": "False"}]}}' >&2
ready full
k exec full -c main -- touch /work/end
finished full
await full 'any(.status.conditions[]; .type == "PodReadyToStartContainers" and .status == "False")'
conditions
field full '.status | "\(.phase), keeps its address: \(.podIP != null), started: \(.containerStatuses[0].started)"'
