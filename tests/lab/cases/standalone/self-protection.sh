# With no setting, a node with no cluster stops the pod that fills the disk or the memory or passes its limit, and starts it again. A shortage that no pod causes stops none.
# beyond-upstream: it never evicts a static pod
# alone: --bare
# timeout: 240
# shellcheck source=/dev/null
. "$LAB_HOME/cases/standalone/standalone.bash"
import_image
mkdir -p pods /var/lib/kubelet
mount -t tmpfs -o size=100m small /var/lib/kubelet
cat >node.yaml <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
staticPodPath: $PWD/pods
failSwapOn: false
# The pods' cgroup is capped at 400 MiB.
systemReserved: {memory: $(awk '/^MemTotal/ { print $2 - 400 * 1024 }' /proc/meminfo)Ki}
evictionHard: {nodefs.available: 30%, allocatableMemory.available: 250Mi}
volumeStatsAggPeriod: 1s
YAML
# pod NAME MEGABYTES [EMPTYDIR-FIELDS]: its first run writes that much.
pod() {
  cat >"pods/$1.yaml" <<YAML
apiVersion: v1
kind: Pod
metadata: {name: $1}
spec:
  volumes: [{name: work, hostPath: {path: $PWD}}, {name: scratch, emptyDir: {${3-}}}]
  containers:
  - name: main
    image: $IMAGE
    command: [sh, -c, "[ -e /work/$1 ] || head -c ${2}000000 /dev/zero >/scratch/file; echo \`ls /scratch\`. >>/work/$1; $IDLE"]
    volumeMounts: [{name: work, mountPath: /work}, {name: scratch, mountPath: /scratch}]
YAML
}
has_run() { (($(wc -l <"$1") >= $2)); }
runs() { for name; do echo "  $name: $(xargs <"$name")"; done; }
pod quiet 5
"$LAB_NODE" --config=node.yaml --hostname-override=box >node.log 2>&1 &
eventually 60 has_run quiet 1
pod hog 80
eventually 90 has_run hog 2
echo "a pod fills the disk:"
runs quiet hog

# dd fills its buffer, and then waits for a reader that never reads.
manifest leak Always "echo . >>/work/leak; mkdir /work/leaked && dd if=/dev/zero bs=200M count=1 | sleep 600; $IDLE" >pods/leak.yaml
eventually 90 has_run leak 2
echo "a pod takes the memory, and is $(grep -o 'leak-box is evicted for.*' node.log | cut -d' ' -f3-):"
runs quiet hog leak

head -c 90000000 /dev/zero >/var/lib/kubelet/ballast
eventually 60 grep -q 'stopping pods would not end it' node.log
pod limited 2 'sizeLimit: 1Mi'
eventually 90 has_run limited 2
echo "something else fills it, and a new pod passes its limit:"
runs quiet hog limited
cat node.log >&2
