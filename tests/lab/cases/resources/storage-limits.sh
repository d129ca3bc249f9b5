# A pod is evicted when it passes an emptyDir's sizeLimit or its own limits on ephemeral storage, and only then.
# timeout: 240
IDLE=${IDLE/exit 0/exit 1}
# start POD FILE MEBIBYTES SIZE-LIMIT STORAGE-LIMIT
start() {
  apply <<YAML
apiVersion: v1
kind: Pod
metadata: {name: $1}
spec:
  volumes: [{name: data, emptyDir: {sizeLimit: $4}}]
  containers:
  - name: main
    image: @IMAGE@
    command: [sh, -c, "dd if=/dev/zero of=$2 bs=1M count=$3; @IDLE@"]
    resources: {limits: {ephemeral-storage: $5}}
    volumeMounts: [{name: data, mountPath: /data}]
  - {name: other, image: "@IMAGE@", command: [sh, -c, "@IDLE@"], resources: {limits: {ephemeral-storage: 8Mi}}}
YAML
}
start within /data/file 3 4Mi 4Mi
start volume /data/file 6 4Mi 20Mi
start container /file 6 4Mi 4Mi
start whole /data/file 14 20Mi 4Mi
for pod in volume container whole; do
  finished $pod 200
  echo "$pod: $(field $pod '.status | "\(.phase), \(.reason), \(.message | rtrimstr(" "))"')"
done
echo "within: $(field within .status.phase)"
