# A second deletion shortens the grace period, a hook that hangs uses it up, and a forced one still stops the pod.
# beyond-upstream: it waits out the first grace period
pod() {
  apply <<YAML
apiVersion: v1
kind: Pod
metadata: {name: $1}
spec:
  terminationGracePeriodSeconds: 3600
  volumes: [{name: work, hostPath: {path: $PWD}}]
  containers:
  - name: main
    image: @IMAGE@
    command: [sh, -c, "trap 'echo TERM >>/work/$1' TERM; echo up >/work/$1; sleep 86400 & while :; do wait; done; : $NS-$1"]
    volumeMounts: [{name: work, mountPath: /work}]
    $2
YAML
  ready "$1"
  eventually 30 test -s "$1"
}
runs() { grep -qsa "${NS}[-]$1" /proc/[0-9]*/cmdline; }
stopped() { ! runs "$1"; }
pod deaf ''
pod hooked 'lifecycle: {preStop: {exec: {command: [sh, -c, "echo hook >>/work/hooked; sleep 86400"]}}}'
pod forced ''

k delete pod deaf --wait=false >&2
eventually 30 grep -q TERM deaf
sleep 3
echo "deaf, within its hour: $(runs deaf && echo runs)"
k delete pod deaf --grace-period=2 --wait=false >&2
eventually 60 k wait --for=delete pod/deaf --timeout=0
echo "deaf, given two seconds: $(stopped deaf && echo stopped)"

k delete pod hooked --grace-period=4 --wait=false >&2
eventually 60 k wait --for=delete pod/hooked --timeout=0
echo "hooked: $(uniq hooked | xargs), $(stopped hooked && echo stopped)"

k delete pod forced --grace-period=0 --force >&2
eventually 60 stopped forced
echo "forced: stopped"
