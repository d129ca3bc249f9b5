# Host devices need no plugin, a claim's CDI devices reach their containers, and devices and volumes outlast an offline reboot.
# beyond-upstream: it has no host devices, its containerd has no CDI, and it starts no pod without the API server
# alone: --no-start
# timeout: 240
# since: 1.34, for resource.k8s.io/v1
# shellcheck source=/dev/null
. "$LAB_HOME/cases/plugins/drivers.bash"
# shellcheck source=/dev/null
. "$LAB_HOME/cases/faults/reboot.bash"
mkdir -p /etc/coracle disk
echo "{offlineStart: true, hostDevices: {lab.test/serial: {paths: [\"$PWD/by-id/usb-*\"]}}}" >/etc/coracle/config.yaml
lab node start
serial='.status.allocatable["lab.test/serial"]'
echo "with nothing plugged in: $(node_field "$serial")"
mkdir by-id
ln -s /dev/zero by-id/usb-meter
eventually 30 node_holds "$serial == \"1\""
printf '%s Healthy\n' a b >health
touch firmware
driver device_plugin
driver dra
eventually 60 node_holds '.status.allocatable["lab.test/widget"] == "2"'
apply <<YAML
{apiVersion: resource.k8s.io/v1, kind: DeviceClass, metadata: {name: card}, spec: {}}
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata: {name: cards}
spec:
  driver: cards.lab.test
  nodeName: lab-node
  pool: {name: box, generation: 1, resourceSliceCount: 1}
  devices: [{name: card-left}, {name: card-right}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: pair}
spec:
  spec:
    devices:
      requests: [{name: left, exactly: {deviceClassName: card}}, {name: right, exactly: {deviceClassName: card}}]
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: disk}
spec:
  capacity: {storage: 10Mi}
  accessModes: [ReadWriteOnce]
  local: {path: "$PWD/disk"}
  claimRef: {namespace: @NS@, name: data}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: Exists}]}]}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data}
spec: {accessModes: [ReadWriteOnce], volumeName: disk, resources: {requests: {storage: 10Mi}}}
---
apiVersion: v1
kind: Pod
metadata: {name: app}
spec:
  resourceClaims: [{name: cards, resourceClaimTemplateName: pair}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]
  containers:
  - name: main
    image: @IMAGE@
    command: [sh, -c, "echo widget \$WIDGETS, \`env | grep ^CARD\`, \`stat -c %t:%T $PWD/by-id/*\` >>/data/runs; @IDLE@"]
    resources: {limits: {lab.test/serial: 1, lab.test/widget: 1}, claims: [{name: cards, request: right}]}
    volumeMounts: [{name: data, mountPath: /data}]
YAML
ready app
eventually 30 test -s disk/runs
echo "first run: $(<disk/runs)"
eventually 30 grep -rq expirationTimestamp /var/lib/coracle/offline-objects

# come_back RUNS: starts the node and its plugins, and waits for the pod's next run.
come_back() {
  : >calls
  lab node launch
  eventually 30 curl -sf localhost:10248/healthz
  # The plugins come back well after the node, as they do when they run in pods.
  sleep 3
  driver device_plugin
  driver dra
  has_run() { (($(wc -l <disk/runs) == $1)); }
  eventually 90 has_run "$1"
}
asked() { echo "asked again: $(jq -r '.call | select(IN("Allocate", "NodePrepareResources"))' calls | sort -u | xargs)"; }
lab apiserver kill
kill_driver device_plugin
kill_driver dra
power_cut
ln -sf /dev/full by-id/usb-meter
come_back 2
echo "after a reboot with no API server: $(tail -1 disk/runs)"
asked

kill_driver device_plugin
kill_driver dra
boot=$(</run/lab/boot-id)
power_cut
echo "$boot" >/run/lab/boot-id
printf '%s\n' "a Healthy" "b Unhealthy" >health
come_back 3
echo "after a soft reboot, with its widget unhealthy: $(tail -1 disk/runs)"
asked

lab apiserver start
rm by-id/usb-meter
eventually 60 node_holds "$serial == \"0\""
kill_driver dra
rm /var/lib/kubelet/plugins_registry/*.sock
no_slices() { [[ -z $(kubectl get resourceslices -o name) ]]; }
eventually 60 no_slices
echo "an unplugged device and a departed driver are no longer offered"
