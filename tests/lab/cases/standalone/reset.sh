# coracle reset undoes a node, asks first, and deletes nothing that is a user's or another runtime's.
# beyond-upstream: it has no such command
# alone: --bare
# timeout: 240
# shellcheck source=/dev/null
. "$LAB_HOME/cases/standalone/standalone.bash"
# On a host whose mounts are private, the node mounts its root folder over itself.
mount --make-private /var/lib
# The mangle tables are shared with other programs, and stay when the node's chain in them goes.
nft add table ip mangle
nft add table ip6 mangle
state() { traces; find /var/lib/coracle 2>/dev/null; cat /proc/sys/net/ipv4/ip_forward; }
state | sort >before
coracle reset --yes

root=/var/lib/node
mkdir -p manifests data/inner
echo precious | tee data/note >data/inner/note
cat >manifests/pods.yaml <<YAML
{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {colour: green}}
---
apiVersion: v1
kind: Pod
metadata: {name: app}
spec:
  shareProcessNamespace: true
  volumes:
  - {name: scratch, emptyDir: {}}
  - {name: memory, emptyDir: {medium: Memory}}
  - {name: settings, configMap: {name: settings}}
  - {name: data, hostPath: {path: "$PWD/data"}}
  containers:
  - name: main
    image: $IMAGE
    command: [sh, -c, "ln -s $PWD/data /scratch/link; trap 'echo stopped >/data/last-words; exit' TERM; sleep 999 & wait"]
    ports: [{containerPort: 80, hostPort: 8080}]
    volumeMounts:
    - {name: scratch, mountPath: /scratch}
    - {name: memory, mountPath: /memory}
    - {name: settings, mountPath: /settings}
    - {name: data, mountPath: /data}
    - {name: data, mountPath: /inner, subPath: inner}
---
apiVersion: v1
kind: Pod
metadata: {name: waiting}
spec:
  volumes: [{name: memory, emptyDir: {medium: Memory}}, {name: absent, configMap: {name: absent}}]
  containers: [{name: main, image: "$IMAGE", volumeMounts: [{name: memory, mountPath: /a}, {name: absent, mountPath: /b}]}]
YAML
manifest deaf Always 'sleep 999' '' 'hostNetwork: true' >manifests/deaf.yaml
running() { [[ $(coracle pods | grep -c Running) == 2 ]]; }
start() {
  "$LAB_NODE" --pod-manifest-path=manifests --root-dir=$root --cert-dir=pki >>node.log 2>&1 &
  node=$!
  eventually 60 running
}
stop() { kill $node; wait $node; }
sleepers() { pgrep -cfx 'sleep 999'; }
# answer WORD: runs reset on a terminal.
answer() { script -qec "$LAB_NODE reset --grace 1" /dev/null <<<"$1" | tr -d '\r' | grep -vx "$1" | sed 's/^Go on? .y.N. [a-z]*$/Go on?/'; }

import_image
start
echo "== refusals"
coracle reset --yes 2>&1
stop
coracle reset 2>&1
answer no
echo "pods still running: $(sleepers)"

echo "== a mount where the node makes none"
scratch=$(echo $root/pods/*/volumes/kubernetes.io~empty-dir/scratch)
mkdir "$scratch/stray" "${scratch%/volumes/*}/stray"
mount --bind data "$scratch/stray"
mount --bind data "${scratch%/volumes/*}/stray"
coracle reset --yes --grace 1 2>&1 | sed -E 's/[0-9a-f]{32}/UID/' | sort
echo "pods still running: $(sleepers); data: $(grep -r . data | sort | xargs)"
umount "${scratch%/volumes/*}/stray"
answer yes | tail -1
echo "left behind: [$(state | sort | diff before -)]"

echo "== --keep-images, and files that are not the node's"
import_image
start
stop
mkdir $root/pods/backup
touch /var/lib/coracle/{notes,import/.apps.tar} /var/log/pods/notes $root/{config.yaml,pods/backup/notes}
coracle reset --yes --grace 0 --keep-images
find /var/lib/coracle /var/log/pods $root -name images -prune -o -type f -print | sort
coracle images list | grep -o "$IMAGE"

echo "== beside another runtime's pod"
start
stop
other=0b1c7a52-6f0e-4d0a-9c55-0123456789ab
group=$(find /sys/fs/cgroup/{pids/,}kubepods/besteffort -maxdepth 0 2>/dev/null)/pod$other
mkdir -p "$group" $root/pods/$other/volumes
sleep 888 &
echo $! >"$group/cgroup.procs"
coracle reset --yes --grace 0
echo "ours: $(sleepers); the other's: $(wc -l <"$group/cgroup.procs") process, $(ls $root/pods/$other)"
echo "data: $(grep -r . data | sort | xargs)"
cat node.log >&2
