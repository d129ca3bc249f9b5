# coracle pods, describe, logs, exec and top work with no API server, and only for root.
# beyond-upstream: the kubelet has no such commands
# alone: --bare
c() { "$LAB_NODE" "$@" 2>&1; }
c pods
lab registry start
python3 -c 'import images; images.push_defaults()'
mkdir manifests
cat >manifests/pods.yaml <<YAML
apiVersion: v1
kind: Pod
metadata: {name: web}
spec:
  containers:
  - {name: main, image: "$IMAGE", command: [sh, -c, "seq 3; until [ -e /tmp/go ]; do sleep 0.1; done; echo later; $IDLE"]}
  - {name: busy, image: "$IMAGE", command: [sh, -c, "echo busy; while :; do :; done"], resources: {limits: {cpu: 50m}}}
---
apiVersion: v1
kind: Pod
metadata: {name: web-stuck}
spec: {containers: [{name: main, image: "localhost:5000/absent:1", imagePullPolicy: Never}]}
YAML
"$LAB_NODE" --pod-manifest-path="$PWD/manifests" --hostname-override=box --fail-swap-on=false --enable-server=false \
  --read-only-port=0 2>/var/log/lab/node.log &
shows() { c "${@:2}" | grep -qE "$1"; }
eventually 60 shows '2/2 +Running' pods
eventually 60 shows ErrImageNeverPull pods
c pods | awk '{print $1, $2, $3, $4, $5}'
c pods -o json | jq -c '[.items[].status.phase]'
echo "socket: $(stat -c '%a %U' /run/coracle/node.sock)"

echo "== describe"
c describe web | tee /dev/stderr | grep -oE '^[A-Z][A-Za-z ]+:' | xargs
c describe web -o json | jq -c '[(.timings | length > 2), any(.events[]; .reason == "Started"), .pod.metadata.name]'
c describe web-s | tee /dev/stderr | grep -oE 'state +waiting \(ErrImageNeverPull' | xargs
c describe we
c describe nothing

echo "== logs"
eventually 30 shows 3 logs web
c logs web --tail 2 | xargs
c logs web -c busy
c logs web -c other
c logs web --previous
c logs -f --tail 1 web >followed &
eventually 30 grep -q 3 followed
c exec web -- touch /tmp/go
eventually 30 grep -q later followed
xargs <followed

echo "== exec"
printf 'b\na\n' | c exec -i web -- sort | xargs
c exec web sh -c "echo \"\$1\" >&2; exit 42" - 'a &=% b'
echo "exit $?"
c exec web -- no-such-program >&2 || echo "unknown program: fails"
head -c 8M /dev/urandom >big
c exec -i web -- cat <big >back && cmp big back && echo "8 MiB there and back"
python3 - <<'PY'
import fcntl, os, pty, struct, termios
def resize(rows, columns):
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
script = 'echo ready; until [ "$(stty size)" = "33 111" ]; do sleep 0.1; done; echo resized; read -r word; exit $word'
child, terminal = pty.fork()
if child == 0:
    os.execv(os.environ["LAB_NODE"], ["coracle", "exec", "-it", "web", "--", "sh", "-c", script])
seen = b""
while b"ready" not in seen:
    seen += os.read(terminal, 100)
resize(33, 111)
while b"resized" not in seen:
    seen += os.read(terminal, 100)
os.write(terminal, b"9\r")
print("terminal: resized, exit", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
PY

echo "== top"
c top | tee /dev/stderr | awk 'NR < 4 {print $1, $2}'
c top -o json | jq -c '.pods[0] | [.name, .millicores > 5, .workingSetBytes > 0]'
