# For cases on a node with no cluster, which run with --bare.

EXAMPLES=$LAB_HOME/../../examples
IMAGE=localhost/coracle-busybox:1
coracle() { "$LAB_NODE" "$@"; }

import_image() { "$EXAMPLES/make-image" image.tar && coracle images import image.tar >&2; }
start_registry() { lab registry start >&2; }

# manifest NAME POLICY SCRIPT [CONTAINER-FIELDS] [POD-FIELDS]: the case's folder is /work.
manifest() {
  cat <<YAML
---
apiVersion: v1
kind: Pod
metadata: {name: $1}
spec:
  restartPolicy: $2
  volumes: [{name: work, hostPath: {path: $PWD}}]
  containers:
  - {name: main, image: "$IMAGE", command: [sh, -c, "$3"], volumeMounts: [{name: work, mountPath: /work}], ${4:-}}
  ${5:-}
YAML
}

# All that pods and nodes may leave on a machine, but for the image store.
traces() {
  find /run /var/lib /var/log \( -path "$PWD" -o -path /var/lib/coracle \) -prune -o -print
  find /var/lib/coracle/{containers,sandboxes} -mindepth 1 2>/dev/null
  find /sys/fs/cgroup -type d
  cut -d' ' -f2 /proc/self/mounts
  ip -o link | cut -d: -f2
  nft list ruleset
  grep -sl coracle /proc/[0-9]*/comm
}
