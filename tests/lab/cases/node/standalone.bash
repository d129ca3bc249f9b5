# A standalone node on a bare machine, for cases that start it themselves.
mkdir -p manifests /etc/coracle
lab registry start
python3 -c 'import images; images.push("busybox:1", [images.busybox_layer()])'

# configure [FIELDS]: replaces the configuration file.
configure() {
  printf '%b\n' "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\nstaticPodPath: manifests" \
    "authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}\nauthorization: {mode: AlwaysAllow}" \
    "evictionHard: {memory.available: 1Mi}\nimageGCHighThresholdPercent: 100\n${1-}" >draft
  mv draft kubelet.yaml
}
launch() {
  "$LAB_NODE" --config kubelet.yaml "$@" >>/var/log/lab/node.log 2>&1 &
  daemon=$!
}
halt() { kill "$daemon"; wait "$daemon" || true; }
get() { curl -fskm 5 "https://127.0.0.1:10250/$1"; }
# status POD JQ: a part of the pod's status, once it runs.
status() { get pods | jq -cre ".items[] | select(.metadata.name == \"$1-lab-node\").status | select(.containerStatuses[0].ready) | $2" | grep .; }
# pod NAME COMMAND [PORTS]
pod() {
  jq -n --arg name "$1" --arg image "$IMAGE" --arg command "$2" --argjson ports "[${3-}]" '{apiVersion: "v1", kind: "Pod", metadata: {$name},
    spec: {terminationGracePeriodSeconds: 1, containers: [{name: "main", $image, command: ["sh", "-c", $command], $ports}]}}' >draft
  mv draft "manifests/$1.json"
  eventually 60 status "$1" .podIP
}
