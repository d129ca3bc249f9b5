# A local or CSI volume in block mode reaches its container as a device that the container may open.
# beyond-upstream: it takes a loop device of the machine for each block volume, so it needs real disks
# shellcheck source=/dev/null
. "$LAB_HOME/cases/plugins/drivers.bash"
# No driver has this major number, so opening a node that is allowed gives ENXIO, and reaches no disk.
mkdir data
mknod local-disk b 4000 1
mknod data/raw-1 b 4000 2
# claim NAME SOURCE
claim() {
  apply <<YAML
apiVersion: v1
kind: PersistentVolume
metadata: {name: @NS@-$1}
spec:
  capacity: {storage: 10Mi}
  accessModes: [ReadWriteOnce]
  volumeMode: Block
  claimRef: {namespace: @NS@, name: $1}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: Exists}]}]}}
  $2
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: $1}
spec: {accessModes: [ReadWriteOnce], volumeMode: Block, volumeName: @NS@-$1, resources: {requests: {storage: 10Mi}}}
YAML
}
claim local "local: {path: $PWD/local-disk}"
claim csi "csi: {driver: raw.lab.test, volumeHandle: raw-1}"
driver csi raw.lab.test
apply <<'YAML'
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {name: raw.lab.test}
spec: {attachRequired: false}
---
apiVersion: v1
kind: Pod
metadata: {name: app}
spec:
  volumes: [{name: local, persistentVolumeClaim: {claimName: local}}, {name: csi, persistentVolumeClaim: {claimName: csi}}]
  containers:
  - name: main
    image: @IMAGE@
    command: [sh, -c, "@IDLE@"]
    volumeDevices: [{name: local, devicePath: /dev/one}, {name: csi, devicePath: /dev/two}]
YAML
ready app
uid=$(field app .metadata.uid)
k exec -i app -- sh <<'SH'
mknod /dev/other b 4000 3
for node in /dev/one /dev/two /dev/other; do echo "$(stat -c '%n: %F %T' $node), $(cat $node 2>&1 | sed 's/.*: //')"; done
SH
echo "NodePublishVolume: $(last NodePublishVolume | sed "s/$uid/UID/; s/$NS/NS/g")"
k delete pod app --wait=false >&2
eventually 60 gone app "$uid"
echo "calls: $(jq -r '.call | select(test("ublish|tage"))' calls | uniq | xargs)"
echo "left over: $(find /var/lib/kubelet/plugins -path "*$NS*" | wc -l); the devices stay: $(echo local-disk data/*)"
kill_driver csi
rm /var/lib/kubelet/plugins_registry/raw.lab.test-reg.sock
