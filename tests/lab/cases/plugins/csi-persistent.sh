# A CSI volume is attached, staged once, published for each pod, grown, and undone in reverse, whenever the node is killed.
# alone: --config '{"syncFrequency": "2s", "volumeStatsAggPeriod": "1s", "nodeStatusUpdateFrequency": "1s"}'
# timeout: 300
# shellcheck source=/dev/null
. "$LAB_HOME/cases/plugins/drivers.bash"
k create secret generic stage --from-literal=word=first >&2
k create secret generic publish --from-literal=word=second >&2
apply <<'YAML'
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {name: shelf.lab.test}
spec: {attachRequired: true, podInfoOnMount: true}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: shelf}
provisioner: shelf.lab.test
allowVolumeExpansion: true
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: disk}
spec:
  storageClassName: shelf
  capacity: {storage: 10Mi}
  accessModes: [ReadWriteOnce]
  mountOptions: [noatime]
  claimRef: {namespace: @NS@, name: data}
  csi:
    driver: shelf.lab.test
    volumeHandle: disk-1
    fsType: ext4
    volumeAttributes: {speed: fast}
    nodeStageSecretRef: {namespace: @NS@, name: stage}
    nodePublishSecretRef: {namespace: @NS@, name: publish}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data}
spec: {storageClassName: shelf, accessModes: [ReadWriteOnce], volumeName: disk, resources: {requests: {storage: 10Mi}}}
YAML
driver csi shelf.lab.test
listed() { kubectl get csinode lab-node -o json | jq -cS '.spec.drivers[0] // empty' | grep .; }
eventually 60 listed
echo "CSINode: $(listed)"
echo "Node: $(node_field '.metadata | [.labels["lab.test/rack"], .annotations["csi.volume.kubernetes.io/nodeid"]]')"

# start POD READ-ONLY
start() {
  apply <<YAML
apiVersion: v1
kind: Pod
metadata: {name: $1}
spec:
  securityContext: {fsGroup: 2000}
  volumes: [{name: data, persistentVolumeClaim: {claimName: data, readOnly: $2}}]
  containers: [{name: main, image: "@IMAGE@", command: [sh, -c, "@IDLE@"], volumeMounts: [{name: data, mountPath: /data}]}]
YAML
}
eventually 60 k wait pvc/data --for=jsonpath=.status.phase=Bound --timeout=0
start one false
one=$(field one .metadata.uid)
plain() { sed -E "s/$one/ONE/g; s/[0-9a-f]{64}/SHA/"; }
attachment() { kubectl get volumeattachments -o name | grep .; }
eventually 60 attachment
eventually 60 node_holds '.status.volumesInUse != null'
echo "before it is attached: in use $(node_field .status.volumesInUse), staged: $(called NodeStageVolume && echo true || echo false)"
kill_during NodePublishVolume kubectl patch "$(attachment)" --subresource=status --type=merge \
  -p '{"status": {"attached": true, "attachmentMetadata": {"slot": "3"}}}'
ready one
for call in NodeStageVolume NodePublishVolume; do echo "$call: $(last $call | plain)"; done
k exec one -- sh -c 'echo kept >/data/note; stat -c "fsGroup: %a %g" /data'

start two true
ready two
two=$(field two .metadata.uid)
echo "a second pod, read-only: $(k exec two -- sh -c 'cat /data/note; touch /data/x 2>/dev/null || echo refused' | xargs)"
echo "mounts, staged and published: $(grep -c /globalmount /proc/self/mounts), $(grep -c 'csi/disk/mount ' /proc/self/mounts)"
figures() {
  kubectl get --raw /api/v1/nodes/lab-node/proxy/stats/summary | jq -ce '.pods[] | select(.podRef.name == "one").volume[] |
    select(.name == "data") | [.pvcRef.name, .capacityBytes, .usedBytes, .availableBytes, .inodes, .inodesUsed]' | grep .
}
eventually 60 figures
echo "figures: $(figures)"
echo "metric: $(kubectl get --raw /api/v1/nodes/lab-node/proxy/metrics | grep ^kubelet_volume_stats_used_bytes)"

k delete pod two --wait=false >&2
eventually 60 gone two "$two"
echo "unstaged while one pod is left: $(called NodeUnstageVolume && echo true || echo false)"

# What the driver's resizer does once the storage has grown.
k patch pvc data -p '{"spec": {"resources": {"requests": {"storage": "20Mi"}}}}' >&2
k patch pvc data --subresource=status --type=merge -p '{"status": {"allocatedResources": {"storage": "20Mi"},
  "allocatedResourceStatuses": {"storage": "NodeResizePending"},
  "conditions": [{"type": "FileSystemResizePending", "status": "True"}]}}' >&2
kubectl patch pv disk -p '{"spec": {"capacity": {"storage": "20Mi"}}}' >&2
eventually 90 k wait pvc/data --for=jsonpath=.status.capacity.storage=20Mi --timeout=0
echo "NodeExpandVolume: $(last NodeExpandVolume | plain)"
echo "claim: $(k get pvc data -o json | jq -c '.status | [.capacity, .conditions, .allocatedResourceStatuses]')"

kill_during NodeUnpublishVolume k delete pod one --wait=false
eventually 90 gone one "$one"
eventually 60 node_holds '.status.volumesInUse == null'
eventually 60 called NodeUnstageVolume
echo "NodeUnstageVolume: $(last NodeUnstageVolume | plain)"
echo "mounts left: $(grep -cE 'kubernetes.io.csi' /proc/self/mounts), data: $(<data/disk-1/note)"

kill_driver csi
rm /var/lib/kubelet/plugins_registry/*.sock
unlisted() { ! listed; }
eventually 60 unlisted
eventually 60 node_holds '.metadata.annotations["csi.volume.kubernetes.io/nodeid"] == null'
echo "a driver that has left is off the CSINode and the Node"
