# For cases of coracle's own commands, which run with --bare. Pods serve the folder /tmp on port 8080.
# shellcheck source=/dev/null
. "$LAB_HOME/cases/faults/reboot.bash"
MANIFESTS=$PWD/manifests
mkdir "$MANIFESTS"
coracle() { "$LAB_NODE" "$@"; }
push() { python3 -c 'import images, sys; images.push_note(*sys.argv[1:])' "$@"; }

boot() {
  python3 -c 'import cluster, sys; cluster.start("node", sys.argv[1:], "node")' "$LAB_NODE" \
    --pod-manifest-path="$MANIFESTS" --fail-swap-on=false --image-gc-high-threshold=100 --eviction-hard='nodefs.available<1Mi' \
    --read-only-port=10255
  eventually 60 coracle get namespaces
}

# workload KIND NAME TAG [SPEC-FIELDS] [CONTAINER-FIELDS] [POD-FIELDS]: serves its image's note, unless that is "bad".
workload() {
  cat <<YAML
---
apiVersion: apps/v1
kind: $1
metadata: {name: $2}
spec: {selector: {matchLabels: {app: $2}}, template: {metadata: {labels: {app: $2}}, spec: {containers: [{
    name: main, image: "localhost:5000/app:$3", readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1},
    command: [sh, -c, "echo this is \$(cat /note); cp /note /tmp; grep -q bad /note || httpd -p 8080 -h /tmp; $IDLE"],
    ${5:-}}], ${6:-}}}, ${4:-}}
YAML
}

# service NAME [TYPE] [PORT-FIELDS]
service() {
  printf -- '---\n{apiVersion: v1, kind: Service, metadata: {name: %s}, spec: {type: %s, selector: {app: %s}, ports: [{targetPort: 8080, %s}]}}\n' \
    "$1" "${2:-ClusterIP}" "$1" "${3:-port: 80}"
}

# Leaves out what is drawn by lot, and the case's folder.
plain() { sed -E "s/-[b-z2-9]{10}-[b-z2-9]{5}\b/-HASH-POD/g; s|$PWD/||g; s/ +/ /g"; }
# put [FLAG...]: applies standard input, and prints the errors and the exit code.
put() {
  coracle apply -f - "$@" >applied 2>&1
  local code=$?
  cat applied >&2
  grep -E '^(error|warning|  \|)' applied | plain
  echo "exit $code"
}
note() { curl -sf --max-time 5 "http://10.77.0.1:$1/note"; }
prints() { [[ $("${@:2}" | xargs) == "$1" ]]; }

lab registry start >&2
for tag in one two bad; do push "app:$tag" $tag; done
