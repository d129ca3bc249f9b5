# A RuntimeClass for gVisor runs a pod of two containers in one sandbox, which outlives the node and leaves nothing behind.
# beyond-upstream: the lab's containerd has no handler for gVisor
# alone: --no-start
# timeout: 300
# shellcheck disable=SC2016
mkdir -p /etc/coracle
# The sandbox uses the pod's network namespace as it is. gVisor's own stack needs an older kernel with Debian's runsc,
# so tests/guest/tools has that.
echo "runtimeHandlers: {runsc: {path: $(command -v runsc), args: [--platform=ptrace, --network=host]}}" >/etc/coracle/config.yaml
lab node start >&2
apply <<'YAML'
{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: gvisor}, handler: runsc}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: page}, data: {index.html: served}}
---
apiVersion: v1
kind: Pod
metadata: {name: pair}
spec:
  runtimeClassName: gvisor
  volumes: [{name: page, configMap: {name: page}}, {name: shared, emptyDir: {}}]
  containers:
  - name: web
    image: "@IMAGE@"
    command: [sh, -c, "httpd -p 8080 -h /page; echo web is up; trap 'echo asked to stop >/shared/last; exit 7' TERM; sleep 86400 & wait"]
    readinessProbe: {httpGet: {port: 8080}, periodSeconds: 1, timeoutSeconds: 10}
    livenessProbe: {exec: {command: [test, "!", -e, /tmp/ill]}, periodSeconds: 2, timeoutSeconds: 20, failureThreshold: 1}
    resources: {limits: {memory: 200Mi, cpu: 500m}, requests: {cpu: 10m}}
    volumeMounts: [{name: page, mountPath: /page}, {name: shared, mountPath: /shared}]
  - name: side
    image: "@IMAGE@"
    command: [sh, -c, "echo from side >/shared/note; echo side is up >&2; @IDLE@"]
    securityContext: {runAsUser: 1000}
    resources: {limits: {memory: 100Mi, cpu: 500m}, requests: {cpu: 10m}}
    volumeMounts: [{name: shared, mountPath: /shared}]
---
apiVersion: v1
kind: Pod
metadata: {name: hog}
spec:
  runtimeClassName: gvisor
  restartPolicy: Never
  shareProcessNamespace: true
  containers:
  - name: main
    image: "@IMAGE@"
    command: [sh, -c, "until [ -e /tmp/grow ]; do sleep 0.5; done; dd if=/dev/zero of=/dev/null bs=300M count=1"]
    tty: true
    resources: {limits: {memory: 150Mi}}
---
apiVersion: v1
kind: Pod
metadata: {name: on-host}
spec: {runtimeClassName: gvisor, hostNetwork: true, containers: [{name: main, image: "@IMAGE@"}]}
YAML
inside() { k exec pair -c "$1" -- sh -c "$2"; }
ready pair
echo "kernel: $(inside web dmesg | grep -o 'Starting gVisor')"
echo "name and user: $(inside side 'echo $(hostname) $(id -u)')"
echo "from the node: $(curl -s "$(field pair .status.podIP):8080")"
echo "over loopback: $(inside side '(printf "GET / HTTP/1.0\r\n\r\n"; sleep 1) | nc 127.0.0.1 8080 | tail -1')"
echo "volumes: $(inside web 'cat /shared/note; touch /page/new 2>&1; true' | xargs -d'\n')"
echo "logs: $(k logs pair -c web), $(k logs pair -c side)"
echo "each has its own processes: $(inside side 'ps -o comm' | grep -c httpd)"
echo "exec: $(echo typed | k exec -i pair -c web -- sh -c 'cat; exit 5' 2>/dev/null; echo $?)" | xargs
echo "exec with a terminal: $(script -qec "kubectl -n $NS exec -it pair -c web -- sh -c 'test -t 0 && echo yes'" /dev/null </dev/null | grep -ao yes)"
kubectl -n "$NS" port-forward pair 18080:8080 >&2 &
eventually 30 curl -sf 127.0.0.1:18080
echo "port-forward: $(curl -s 127.0.0.1:18080)"
kill $!

in_pod() { for pid in $(pgrep -f '^runsc-sandbox'); do grep -q "pod$(field pair .metadata.uid)/" "/proc/$pid/cgroup" && return; done; }
echo "the sandbox is in the pod's cgroup: $(in_pod && echo yes)"
echo "memory that it sees: $(inside web "awk '/MemTotal/ { print \$2 / 1024 }' /proc/meminfo") MiB"
has_figures() {
  kubectl get --raw /api/v1/nodes/lab-node/proxy/stats/summary | jq '.pods[] | select(.podRef.name == "pair")
    | .memory.workingSetBytes > 10e6 and .network.rxBytes > 0 and (.network.interfaces | map(.name) | index("cni0") | not)
      and (.containers | length == 2 and all(.memory.workingSetBytes > 0))' | grep -x true
}
eventually 60 has_figures

lab node kill
lab node start >&2
eventually 60 inside web 'touch /tmp/ill'
await pair '.status.containerStatuses[] | select(.name == "web") | .restartCount == 1 and .ready'
field pair '.status.containerStatuses[] | "\(.name): \(.restartCount) restarts, last code \(.lastState.terminated.exitCode)"'
echo "after the restart: $(inside side 'cat /shared/last'), $(curl -s "$(field pair .status.podIP):8080")"

ready hog
echo "shared processes: $(k exec hog -- ps -o pid,comm | awk '$1 == 1 { print $2 }')"
k exec hog -- touch /tmp/grow >&2
finished hog
field hog '.status.containerStatuses[0].state.terminated | "over its limit: \(.reason) \(.exitCode)"'
refusal() { k get events --field-selector involvedObject.name=on-host -o json | grep -om1 'a pod in gVisor cannot have hostNetwork'; }
eventually 30 refusal
refusal

k delete pods --all >&2
left() {
  pgrep -l 'runsc|^exe$|coracle-wait'
  find /sys/fs/cgroup -type d -regextype egrep -regex '.*/[0-9a-f]{64}'
  find /run/netns /run/coracle/{sandboxes,containers} -mindepth 1
  find /run -name 'runsc*'
}
nothing_left() { [[ -z $(left) ]]; }
eventually 90 nothing_left
echo "nothing is left"
