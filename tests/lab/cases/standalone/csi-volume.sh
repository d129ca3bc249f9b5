# alone: --bare
# beyond-upstream: its static pods cannot have CSI volumes
# With no API server, a manifest's inline CSI volume is served by whichever driver has registered under that name.
# shellcheck source=/dev/null
. "$LAB_HOME/cases/standalone/standalone.bash"
# shellcheck source=/dev/null
. "$LAB_HOME/cases/plugins/drivers.bash"
import_image
mkdir manifests
cat >manifests/app.yaml <<YAML
apiVersion: v1
kind: Pod
metadata: {name: app}
spec:
  volumes: [{name: keys, csi: {driver: vault.lab.test}}]
  containers:
  - {name: main, image: "$IMAGE", command: [sh, -c, "touch /keys/written; $IDLE"], volumeMounts: [{name: keys, mountPath: /keys}]}
YAML
"$LAB_NODE" --pod-manifest-path="$PWD/manifests" --hostname-override=box >&2 &
node=$!
eventually 30 test -d /var/lib/kubelet/plugins_registry
driver csi vault.lab.test
written() { compgen -G 'data/*/written'; }
eventually 60 written
echo "published for: $(last NodePublishVolume '.context["csi.storage.k8s.io/pod.name"]')"
rm manifests/app.yaml
eventually 60 called NodeUnpublishVolume
echo "unpublished with the pod"
kill_driver csi
kill "$node"
