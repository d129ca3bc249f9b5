# An image is a read-only volume, a read-only mount can be recursive, and a subPath's link cannot lead out of its volume.
# beyond-upstream: its containerd has neither image volumes nor recursive read-only mounts
python3 -c 'import images; images.push_note("model:1", "weights")'
mkdir -p out host/inner volume outside
mount -t tmpfs -o size=1m tmpfs host/inner
ln -s "$PWD/outside" volume/link
# The API server drops image volumes unless a feature gate is on, so this pod is a static one.
cat >.manifest <<YAML
apiVersion: v1
kind: Pod
metadata: {name: reader, namespace: $NS}
spec:
  volumes:
  - {name: model, image: {reference: "localhost:5000/model:1"}}
  - {name: host, hostPath: {path: "$PWD/host"}}
  - {name: out, hostPath: {path: "$PWD/out"}}
  containers:
  - name: main
    image: $IMAGE
    command: [sh, -c, "sh /out/look >/out/draft; mv /out/draft /out/seen; $IDLE"]
    volumeMounts:
    - {name: model, mountPath: /model}
    - {name: model, mountPath: /part, subPath: etc}
    - {name: host, mountPath: /shallow, readOnly: true}
    - {name: host, mountPath: /deep, readOnly: true, recursiveReadOnly: Enabled}
    - {name: out, mountPath: /out}
YAML
cat >out/look <<'SH'
echo "the image holds: $(cat /model/note); its subPath: $(ls /part/passwd)"
for folder in /model /shallow/inner /deep/inner; do
  touch $folder/new 2>/dev/null && echo "$folder: writable" || echo "$folder: read-only"
done
SH
mv .manifest "/etc/kubernetes/manifests/$NS.yaml"
apply <<YAML
apiVersion: v1
kind: Pod
metadata: {name: linked}
spec:
  volumes: [{name: data, hostPath: {path: "$PWD/volume"}}]
  containers: [{name: main, image: "@IMAGE@", volumeMounts: [{name: data, mountPath: /data, subPath: link/made}]}]
YAML
eventually 60 test -e out/seen
cat out/seen
rm "/etc/kubernetes/manifests/$NS.yaml"
await linked '.status.containerStatuses[0].state.waiting.reason == "CreateContainerConfigError"'
field linked '.status.containerStatuses[0].state.waiting.message'
echo "made outside: $(find outside -mindepth 1 | wc -l)"
umount host/inner
