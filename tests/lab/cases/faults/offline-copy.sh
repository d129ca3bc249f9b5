# Secrets reach the disk only with offlineStart. With it, a boot with no server, registry or route runs all but attached volumes.
# beyond-upstream: it starts none of the cluster's pods until the API server is back
# alone: --no-start
# timeout: 300
# shellcheck source=/dev/null
. "$LAB_HOME/cases/plugins/drivers.bash"
# shellcheck source=/dev/null
. "$LAB_HOME/cases/faults/observe.bash"
# shellcheck source=/dev/null
. "$LAB_HOME/cases/faults/reboot.bash"
lab node start
k create secret generic login --from-literal=word=tulip >&2
apply <<'YAML'
{apiVersion: storage.k8s.io/v1, kind: CSIDriver, metadata: {name: shelf.lab.test}, spec: {attachRequired: true}}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: disk}
spec:
  capacity: {storage: 10Mi}
  accessModes: [ReadWriteOnce]
  claimRef: {namespace: @NS@, name: data}
  csi: {driver: shelf.lab.test, volumeHandle: disk-1}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data}
spec: {accessModes: [ReadWriteOnce], volumeName: disk, resources: {requests: {storage: 10Mi}}}
YAML
driver csi shelf.lab.test
# pod NAME VOLUME: each run notes the sum of its token, and lives until the file NAME.sick appears.
pod() {
  apply <<YAML
apiVersion: v1
kind: Pod
metadata: {name: $1}
spec:
  volumes: [{name: case, hostPath: {path: $PWD}}, {name: in, $2}]
  containers:
  - name: main
    image: @IMAGE@
    command: [sh, -c, "rm -f /case/$1.sick; cat /var/run/secrets/*/*/token | md5sum >>/case/$1; @IDLE@"]
    env: [{name: MARK, value: $1}]
    livenessProbe: {exec: {command: [test, "!", -e, /case/$1.sick]}, periodSeconds: 1, failureThreshold: 1}
    volumeMounts: [{name: case, mountPath: /case}, {name: in, mountPath: /in}]
YAML
}
pod kept 'secret: {secretName: login}'
pod doomed 'emptyDir: {}'
pod attached 'persistentVolumeClaim: {claimName: data}'
attachment() { kubectl get volumeattachments -o name | grep .; }
eventually 60 attachment
kubectl patch "$(attachment)" --subresource=status --type=merge -p '{"status": {"attached": true}}' >&2
for name in kept doomed attached; do ready $name; done
on_disk() { find /var/lib /var/log -xdev -type f ! -path '/var/lib/registry/*' -exec grep -lE 'tulip|dHVsaXA' {} + | wc -l; }
runs() { for name in kept doomed attached; do echo "$name $(wc -l <$name)"; done | xargs; }
echo "without the setting, files with the Secret: $(on_disk), though the pod reads $(k exec kept -- cat /in/word)"

lab node stop
mkdir -p /etc/coracle
echo 'offlineStart: true' >/etc/coracle/config.yaml
lab node start
is_copied() { (($(on_disk) == 1 && $(find /var/lib/coracle/offline*/ -name 'tokens-*' -o -path '*/pods/*.json' | wc -l) == 6)); }
eventually 30 is_copied
token() { k exec kept -- cat /var/run/secrets/kubernetes.io/serviceaccount/token; }
token_is_copied() { grep -rqF "$(token)" /var/lib/coracle/offline-objects; }
eventually 30 token_is_copied
last_token=$(token | md5sum)
echo "with it: $(on_disk), in a folder of mode $(stat -c %a /var/lib/coracle/offline-objects)"

power_cut
k delete pod doomed --force >&2
lab apiserver kill
lab registry kill
ip route del default
start() { "$LAB_NODE" --kubeconfig=/etc/kubernetes/kubelet.conf --config=/var/lib/kubelet/config.yaml >>/var/log/lab/node.log 2>&1 & }
start
eventually 60 has_lines kept 2
eventually 60 has_lines doomed 2
touch kept.sick
eventually 60 has_lines kept 3
echo "offline, after one failed probe: $(runs); with the last token: $(tail -2 kept | grep -cxF "$last_token")"

lab apiserver start
eventually 90 has_lines attached 2
doomed_is_gone() { (($(processes doomed) == 0)); }
eventually 60 doomed_is_gone
await kept '.status.containerStatuses[0] | .restartCount == 2 and .ready'
echo "the server is back, and the deleted pod stopped: $(runs)"

kill $!
wait $!
lab apiserver kill
rm /etc/coracle/config.yaml
start
eventually 30 grep -q 'with offlineStart: true in /etc/coracle/config.yaml' /var/log/lab/node.log
no_copy() { ! ls -d /var/lib/coracle/offline* ; }
soon 10 no_copy
echo "turned off, the log names the setting; files with the Secret: $(on_disk), of the copy: $(find /var/lib/coracle -path '*/offline*' | wc -l)"
trap - EXIT
