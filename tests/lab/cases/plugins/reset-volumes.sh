# coracle reset unmounts persistent volumes with their driver gone, keeps their data, and frees the pods' CNI addresses.
# beyond-upstream: it has no such command
# alone:
# shellcheck source=/dev/null
. "$LAB_HOME/cases/plugins/drivers.bash"
mkdir data local
mknod data/raw-1 b 4000 2
# claim NAME MODE SOURCE
claim() {
  apply <<YAML
apiVersion: v1
kind: PersistentVolume
metadata: {name: $1}
spec:
  capacity: {storage: 10Mi}
  accessModes: [ReadWriteOnce]
  volumeMode: $2
  claimRef: {namespace: @NS@, name: $1}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: Exists}]}]}}
  $3
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: $1}
spec: {accessModes: [ReadWriteOnce], volumeMode: $2, volumeName: $1, resources: {requests: {storage: 10Mi}}}
YAML
}
claim local Filesystem "local: {path: $PWD/local}"
claim csi Filesystem "csi: {driver: shelf.lab.test, volumeHandle: disk-1}"
claim raw Block "csi: {driver: shelf.lab.test, volumeHandle: raw-1}"
driver csi shelf.lab.test
echo '{apiVersion: storage.k8s.io/v1, kind: CSIDriver, metadata: {name: shelf.lab.test}, spec: {attachRequired: false}}' | apply
for pod in one two; do
  apply <<YAML
apiVersion: v1
kind: Pod
metadata: {name: $pod}
spec:
  volumes:
  - {name: local, persistentVolumeClaim: {claimName: local}}
  - {name: csi, persistentVolumeClaim: {claimName: csi}}
  - {name: raw, persistentVolumeClaim: {claimName: raw}}
  containers:
  - name: main
    image: @IMAGE@
    command: [sh, -c, "touch /local/$pod /csi/$pod; @IDLE@"]
    volumeMounts: [{name: local, mountPath: /local}, {name: csi, mountPath: /csi}]
    volumeDevices: [{name: raw, devicePath: /dev/raw}]
YAML
  ready $pod
  eventually 30 test -e data/disk-1/$pod
done
held() {
  echo "mounts: $(grep -q ' /var/lib/kubelet/' /proc/mounts && echo some || echo none);" \
    "addresses: $(find /var/lib/cni/networks -name '10.*' | wc -l); pod folders: $(find /var/lib/kubelet/pods/* -maxdepth 0 | wc -l)"
}
held
kill_driver csi
lab node stop
"$LAB_NODE" reset --yes
held
find data local ! -type d | sort | xargs
lab node start
eventually 60 "$LAB_NODE" pods
echo "the node starts again, with its certificate: $("$LAB_NODE" doctor | grep -c '^ok  *API server')"
