# A pod whose sandbox dies gets a new one and runs its init containers again, unless it may never restart.
pod() {
  apply <<YAML
apiVersion: v1
kind: Pod
metadata: {name: $1}
spec:
  restartPolicy: $2
  shareProcessNamespace: true
  volumes: [{name: work, hostPath: {path: $PWD}}]
  initContainers: [{name: init, image: "@IMAGE@", command: [sh, -c, "echo init >>/work/$1"], volumeMounts: &work [{name: work, mountPath: /work}]}]
  containers:
  - {name: main, image: "@IMAGE@", command: [sh, -c, "echo main >>/work/$1; @IDLE@"], env: [{name: MARK, value: $NS-$1}], volumeMounts: *work}
YAML
}
# A shared PID namespace ends with its first process.
lose() {
  local member space
  member=$(grep -slzx "MARK=$NS-$1" /proc/[0-9]*/environ | head -1)
  space=$(readlink "${member%/*}/ns/pid")
  for process in /proc/[0-9]*; do
    [[ $(readlink "$process/ns/pid") == "$space" ]] && grep -qP '^NSpid:.*\t1$' "$process/status" && kill -KILL "${process#/proc/}"
  done
}
pod lasting Always
pod once Never
for name in lasting once; do
  ready $name
  eventually 30 grep -q main $name
done
first=$(field lasting .status.podIP)
lose lasting
lose once
await lasting ".status | .containerStatuses[0].restartCount > 0 and .containerStatuses[0].ready and .podIP != \"$first\""
twice() { (($(wc -l <lasting) == 4)); }
eventually 30 twice
echo "lasting: $(xargs <lasting), $(field lasting '.status | "\(.phase), addresses \(.podIPs | length)"')"
changed() { k get events --field-selector involvedObject.name=lasting,reason=SandboxChanged -o name | grep -q .; }
eventually 30 changed
finished once
echo "once: $(xargs <once), $(field once .status.phase)"
