# Every file that the node reads may have a BOM, CRLF, comments and anchors, or be JSON; a misspelt field is named, a fault has its line.
# beyond-upstream: it reads neither config.yaml nor registries.yaml, and only one pod from a manifest
# alone: --bare
lab registry start
python3 -c 'import images; images.push("hub/busybox:1", [images.busybox_layer()])'
mkdir -p pods /etc/coracle
as_windows_saves() { printf '\xef\xbb\xbf'; sed 's/$/\r/'; }
as_windows_saves >kubelet.yaml <<'YAML'
# The node
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
staticPodPath: pods # beside this file
failSwapOn: no
kubeReserved: &little {memory: 10Mi}
systemReserved: {<<: *little}
authentication: {webhook: {enabled: off}}
authorization: {mode: AlwaysAllow}
clusterDNS: [10.9.9.9]
maxPod: 3
---
YAML
printf '{\n\t"network": {"subnets": ["10.5.0.0/24"]},\n\t"oflineStart": true\n}\n' | as_windows_saves >/etc/coracle/config.yaml
as_windows_saves >/etc/coracle/registries.yaml <<'YAML'
mirrors:
  one.example.test: &near
    endpoint:
    - http://localhost:5000 # in the cupboard
    rewrite: {"^(.*)": "hub/$1"}
  two.example.test: *near
configs:
#  none yet
---
mirrors: {three.example.test: {endpoints: []}}
YAML
as_windows_saves >pods/all.yaml <<'YAML'
apiVersion: v1
kind: ConfigMap
metadata: {name: script}
data:
  run: |
    #!/bin/sh
    echo $(stat -Lc %a $0) $(hostname -i | cut -d. -f1-3) $(grep nameserver /etc/resolv.conf)
--- # two pods
apiVersion: v1
kind: List
items:
- &pod
  apiVersion: v1
  kind: Pod
  metadata: {name: one}
  spec: &spec
    restartPolicy: Never
    volumes: [{name: script, configMap: {name: script, defaultMode: 0750}}]
    containers:
    - &main {name: main, image: one.example.test/busybox:1, command: [/in/run], volumeMounts: [{name: script, mountPath: /in}]}
- <<: *pod
  metadata: {name: two}
  spec:
    <<: *spec
    containers: [{<<: *main, image: two.example.test/busybox:1, imagePullPolice: Always}]
YAML
cp pods/all.yaml pods/all.yaml~
cp pods/all.yaml pods/.all.yaml.swp
"$LAB_NODE" --config kubelet.yaml >node.log 2>&1 &
printed() { "$LAB_NODE" logs "$1" | grep .; }
for pod in one two; do
  eventually 60 printed $pod
  echo "$pod: $(printed $pod)"
done
for field in maxPod oflineStart endpoints imagePullPolice; do
  echo "$field: in the log $(grep -cwm1 $field node.log), by check $("$LAB_NODE" check kubelet.yaml /etc/coracle/* pods/all.yaml 2>&1 >/dev/null | grep -cw $field)"
done
echo "copies that are warned of: $(grep duplicate node.log | grep -oE '[.a-z]*all.yaml[~.a-z]*' | sort -u | xargs)"
for file in kubelet.yaml /etc/coracle/registries.yaml pods/all.yaml; do
  sed '5s/:/: "a" b/' $file >broken.yaml
  "$LAB_NODE" check broken.yaml >/dev/null 2>fault
  echo "${file##*/}, broken: exit $?, $(grep -oE 'line [0-9]+' fault | head -1)"
done
echo "from a pipe: $(tee <kubelet.yaml | "$LAB_NODE" check - 2>&1 >/dev/null | grep -c '^warning: -: .*maxPod')"
cat node.log >&2
