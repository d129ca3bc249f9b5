# For tests that run a standalone node in the lab's guest. They set $binary, and end with `finish`.
# shellcheck disable=SC2154,SC2317 # The test sets $binary, and "eventually" calls functions.

grep -qw 'lab_guest=[^ ]*' /proc/cmdline || { echo "--inside is for the guest only" >&2; exit 1; }
lab=$(dirname "${BASH_SOURCE[0]}")/../lab failed=0

# check WHAT EXPECTED FOUND
check() {
  if [[ $3 == "$2" ]]; then echo "ok   $1"; else echo "FAIL $1: expected '$2', found '$3'"; failed=1; fi
}
eventually() {
  local deadline=$((SECONDS + 300))
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || { echo "FAIL waited in vain for: $*"; tail -n 30 /var/log/node.log; exit 1; }
    sleep 1
  done
}
finish() {
  ((failed == 0)) || tail -n 30 /var/log/node.log
  echo "done in $SECONDS s"
  exit "$failed"
}

# configure: standard input has more fields of the KubeletConfiguration.
configure() {
  cat - >/etc/node.yaml <(echo "apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
staticPodPath: /etc/manifests
readOnlyPort: 10255
address: 127.0.0.1
authentication: {webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}")
}
get() { curl -sf "http://127.0.0.1:10255/$1"; }
start_node() {
  "$binary" --config=/etc/node.yaml --hostname-override=guest >>/var/log/node.log 2>&1 &
  node=$!
  eventually get pods
}
kill_node() {
  kill -KILL "$node"
  wait "$node" 2>/dev/null || true
}

# container NAME LIMITS [REQUESTS] [SCRIPT]: it writes its ID on the host and its widgets to /run/work, and runs the script.
container() {
  echo "{name: $1, image: example.test/busybox:1, imagePullPolicy: Never, resources: {limits: {$2}, requests: {${3-}}},
    command: [sh, -c, 'echo \$WIDGETS >/work/$1.widgets; echo \$\$\$\$ >/work/$1.pid; ${4:-exec sleep 3600}'],
    volumeMounts: [{name: work, mountPath: /work}]}"
}
# pod NAME CONTAINERS [INIT-CONTAINERS]
pod() {
  echo "{apiVersion: v1, kind: Pod, metadata: {name: $1}, spec: {hostNetwork: true, hostPID: true, restartPolicy: Never,
    terminationGracePeriodSeconds: 0, volumes: [{name: work, hostPath: {path: /run/work}}],
    containers: [$2], initContainers: [${3-}]}}" >/run/work/manifest
  mv /run/work/manifest "/etc/manifests/$1.yaml"
}
status() { get pods | jq -er ".items[] | select(.metadata.name == \"$1-guest\") | .status | $2"; }
# started CONTAINER...
started() { for name; do eventually test -s "/run/work/$name.pid"; done; }
# cgroup CONTAINER: its folder.
cgroup() { echo "/sys/fs/cgroup$(cut -d: -f3 "/proc/$(<"/run/work/$1.pid")/cgroup")"; }
has_no_pods() { [[ $(get pods | jq '.items | length') == 0 ]]; }
remove_pods() {
  rm /etc/manifests/*.yaml
  eventually has_no_pods
}

# The guest's root is an overlay, which cannot hold another's upper folder.
mkdir -p /var/tmp/lib /etc/manifests /run/work
mount --bind /var/tmp/lib /var/lib
mount --make-rshared /
"$lab/archive.py" /run/busybox.tar
"$binary" images import /run/busybox.tar >/dev/null
