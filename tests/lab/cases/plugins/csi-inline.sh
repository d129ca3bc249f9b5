# An inline CSI volume waits for a driver that is absent or failing, holds up no other pod, and brings tokens and Secrets.
# shellcheck source=/dev/null
. "$LAB_HOME/cases/plugins/drivers.bash"
k create secret generic login --from-literal=word=tulip >&2
apply <<'YAML'
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {name: vault.lab.test}
spec:
  attachRequired: false
  podInfoOnMount: true
  requiresRepublish: true
  volumeLifecycleModes: [Ephemeral]
  tokenRequests: [{audience: vault}]
---
apiVersion: v1
kind: Pod
metadata: {name: app}
spec:
  volumes: [{name: keys, csi: {driver: vault.lab.test, volumeAttributes: {role: web}, nodePublishSecretRef: {name: login}}}]
  containers: [{name: main, image: "@IMAGE@", command: [sh, -c, "@IDLE@"], volumeMounts: [{name: keys, mountPath: /keys}]}]
YAML
eventually 60 warned app FailedMount 'not found in the list of registered CSI drivers'
echo "without its driver: $(field app .status.phase), FailedMount"
touch fail.NodePublishVolume
driver csi vault.lab.test
eventually 60 warned app FailedMount 'told to fail'
echo "while the driver fails: FailedMount with its words"
touch hold.NodePublishVolume
rm fail.NodePublishVolume
eventually 90 test -e held.NodePublishVolume
k run other --image="$IMAGE" --restart=Never -- true >&2
finished other
echo "while the driver is slow, another pod: $(field other .status.phase)"
rm hold.NodePublishVolume
ready app
uid=$(field app .metadata.uid)
handle=csi-$(printf %s "${uid}keys" | sha256sum | cut -c-64)
tokens='.context["csi.storage.k8s.io/serviceAccount.tokens"]'
echo "NodePublishVolume: $(last NodePublishVolume "del($tokens)" | sed "s/$uid/UID/g; s/$handle/HANDLE/")"
echo "token: $(last NodePublishVolume "$tokens"' | fromjson.vault | [keys,
  (.token | split(".")[1] | gsub("-"; "+") | gsub("_"; "/") | @base64d | fromjson | .aud, ."kubernetes.io".pod.name)]')"
echo secret >"data/$handle/key"
echo "the pod reads: $(k exec app -- cat /keys/key)"
echo "staged: $(called NodeStageVolume && echo true || echo false)"

: >calls
k annotate pod app touched=yes >&2
eventually 90 called NodePublishVolume
echo "it is published again while the pod runs"

kill_driver csi
k delete pod app --wait=false >&2
driver csi vault.lab.test
eventually 90 gone app "$uid"
echo "a restarted driver unpublishes it: $(last NodeUnpublishVolume .id | sed "s/$handle/HANDLE/"); mounts left: $(grep -c "$uid" /proc/self/mounts)"
kill_driver csi
rm /var/lib/kubelet/plugins_registry/vault.lab.test-reg.sock
