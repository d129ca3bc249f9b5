# A cluster's pods, with their volumes and logs, go on through an upgrade, and can be changed and deleted after it.
# beyond-upstream: it upgrades coracle
# alone: --no-start
# timeout: 300
# shellcheck source=/dev/null
. "$LAB_HOME/../upgrade/upgrade.bash"
mkdir -p /etc/coracle
echo 'offlineStart: true' >/etc/coracle/config.yaml
lab node start
k create configmap words --from-literal=word=before >&2
apply <<YAML
apiVersion: v1
kind: Pod
metadata: {name: app}
spec:
  terminationGracePeriodSeconds: 1
  securityContext: {fsGroup: 2000, seccompProfile: {type: RuntimeDefault}}
  volumes: [{name: words, configMap: {name: words}}, {name: data, emptyDir: {}}]
  initContainers: [{name: init, image: "@IMAGE@", command: [sh, -c, "echo init >>/data/runs"], volumeMounts: [{name: data, mountPath: /data}]}]
  containers:
  - name: main
    image: "@IMAGE@"
    command: [sh, -c, 'echo main >>/data/runs; $COUNT']
    lifecycle: {postStart: {exec: {command: [sh, -c, "echo hook >>/data/runs"]}}}
    livenessProbe: {exec: {command: ["true"]}, periodSeconds: 1, timeoutSeconds: 10}
    resources: {limits: {cpu: 500m, memory: 64Mi}}
    volumeMounts: [{name: words, mountPath: /words}, {name: data, mountPath: /data}]
---
apiVersion: v1
kind: Pod
metadata: {name: job}
spec:
  restartPolicy: Never
  containers: [{name: main, image: "@IMAGE@", command: [sh, -c, "until test -e /tmp/go; do sleep 0.1; done; exit 7"]}]
YAML
cat >/etc/kubernetes/manifests/fixed.yaml <<YAML
{apiVersion: v1, kind: Pod, metadata: {name: fixed, namespace: $NS}, spec: {containers: [{name: main, image: "$IMAGE", command: [sh, -c, "$IDLE"]}]}}
YAML
for pod in app job fixed-lab-node; do ready $pod; done
containers() { k get pods -o json | jq -c '[.items[].status | .podIP, (.containerStatuses[] | .containerID, .restartCount)]'; }
before=$(containers)

lab node stop
replace_binary
lab node start
eventually 30 keeper_is_upgraded
k patch configmap words -p '{"data": {"word": "after"}}' >&2
updated() { k exec app -c main -- grep -x after /words/word; }
eventually 90 updated
echo "the same containers and addresses: $([[ $(containers) == "$before" ]] && echo yes)"
echo "runs: $(k exec app -c main -- sort /data/runs | xargs); the log is $(k logs app -c main | counted)"
k exec job -- touch /tmp/go
finished job
echo "an exit after the upgrade: $(field job '.status.containerStatuses[0].state.terminated.exitCode')"
rm /etc/kubernetes/manifests/fixed.yaml
k delete pods app job --timeout=60s >&2
gone() { [[ -z $(ls /var/lib/kubelet/pods) ]]; }
eventually 60 gone
echo "set aside as damaged: [$(find /var/lib/coracle -name '*.damaged')]"
