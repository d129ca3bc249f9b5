# A private image is no more open as a volume or by its ID than by its name, until the operator loads it.
# beyond-upstream: by default, 1.34 gives any pod any image that is on the node
# alone: --bare
# shellcheck source=/dev/null
. "$LAB_HOME/cases/node/standalone.bash"
registry=$(python3 -m front --auth basic --login ann:secret)
python3 -c 'import images; images.push_note("kept:1", "private text")'
jq -n --arg registry "$registry" '{auths: {($registry): {username: "ann", password: "secret"}}}' >login.json
jq '{apiVersion: "v1", kind: "Secret", metadata: {name: "ann"}, type: "kubernetes.io/dockerconfigjson",
  data: {".dockerconfigjson": (tojson | @base64)}}' login.json >manifests/secret.json
configure
launch
outcome() {
  get pods | jq -re ".items[] | select(.metadata.name == \"$1-lab-node\").status.containerStatuses[0].state
    | .terminated.reason // (.waiting.reason // empty | select(startswith(\"Err\")))" | grep .
}
# try POD IMAGE POLICY [SECRET]: reads a file of the image, which is a volume.
try() {
  cat >draft <<YAML
apiVersion: v1
kind: Pod
metadata: {name: $1}
spec:
  restartPolicy: Never
  imagePullSecrets: [${4:+"{name: $4}"}]
  volumes: [{name: kept, image: {reference: "$2", pullPolicy: $3}}]
  containers: [{name: main, image: $IMAGE, command: [cat, /kept/note], volumeMounts: [{name: kept, mountPath: /kept}]}]
YAML
  mv draft "manifests/$1.yaml"
  eventually 60 outcome "$1"
  echo "$1: $(outcome "$1")"
}
try owner "$registry/kept:1" IfNotPresent ann
id=$("$LAB_NODE" images list -o json | jq -r '.[] | select(.tags[0] | contains("kept")).id')
try stranger "$registry/kept:1" Never
try stranger-by-id "$id" Never
try owner-by-id "$id" Never ann
"$LAB_NODE" images pull localhost:5000/kept:1 >&2
try stranger-once-loaded "$registry/kept:1" Never
