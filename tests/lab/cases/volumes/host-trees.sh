# The host's own trees can be volumes: one that holds a pinned mount namespace, and /sys and /proc, whose masks stay.
# shellcheck disable=SC2016  # The scripts run in the containers.
mkdir pins
mount -t tmpfs -o size=64k pins pins && mount --make-private pins && touch pins/namespace pins/mark
# A namespace can be pinned only from an older one, and the kernel numbers them separately on each processor.
pin() { for cpu in $(seq 0 $(($(nproc --all) - 1))); do taskset -c "$cpu" unshare --mount=pins/namespace true && return; done; }
pin || exit

# try NAME HOST-PATH MOUNT-PATH SCRIPT
try() {
  apply <<YAML
apiVersion: v1
kind: Pod
metadata: {name: $1}
spec:
  restartPolicy: Never
  volumes: [{name: host, hostPath: {path: "$2"}}]
  containers: [{name: main, image: "@IMAGE@", command: [sh, -c, '$4'], volumeMounts: [{name: host, mountPath: "$3"}]}]
YAML
  finished "$1"
  echo "$1: $(field "$1" '.status.containerStatuses[0].state.terminated.reason'): $(k logs "$1" | xargs)"
}
try pinned "$PWD" /host 'ls /host/pins/mark'
try root / /host "basename /host$PWD/pins/m*"
try sys /sys /sys 'echo firmware $(ls /sys/firmware | wc -l)'
try proc /proc /proc 'grep -qs kube-apiserver /proc/*/comm && echo host; echo keys $(wc -c </proc/keys); (echo other >/proc/sys/kernel/hostname) 2>/dev/null || echo read-only'
umount pins/namespace pins
