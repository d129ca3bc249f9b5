# The lab's side of the arm64 test: a registry with TLS, a control plane, and what the cluster sees of the guest.
set -euo pipefail
work=$1
export NS=arm64
# shellcheck source=/dev/null
. "$LAB_HOME/lib.sh"
# shellcheck source=/dev/null
. "$LAB_HOME/cases/join/invite.bash"
"$LAB_NODE" join --print-manifest | kubectl apply -f - >&2

pki=/etc/kubernetes/pki
jq ".http = {addr: \"10.77.0.1:5443\", tls: {certificate: \"$pki/apiserver.crt\", key: \"$pki/apiserver.key\"}}" \
  /etc/lab-registry.yml >registry.yml
docker-registry serve registry.yml >/var/log/lab/registry-tls.log 2>&1 &
python3 - "$work/root/bin/busybox" <<'PYTHON'
import sys
from pathlib import Path
from images import OCI, busybox_layer, entry, layer, push_image, push_manifest

base = busybox_layer()
arm64 = layer([entry("bin/busybox", Path(sys.argv[1]).read_bytes(), mode=0o755)])
push_manifest("busybox:both", f"{OCI}.index.v1+json", manifests=[
    push_image("busybox:amd64", [base], {}), push_image("busybox:arm64", [base, arm64], {}, platform="linux/arm64")])
PYTHON
export IMAGE=10.77.0.1:5443/busybox:both

ip tuntap add guest mode tap
ip address add 10.78.0.1/24 dev guest
ip link set guest up
install -D -t "$work/initrd/lab" $pki/ca.crt
echo "10.77.0.1:6443 --token ${token:?} --discovery-token-ca-cert-hash ${pin:?}" >"$work/initrd/lab/invitation"
mkfifo keyboard
exec 3<>keyboard
touch console
bash "$work/boot" <&3 | tee console &
guest=$!

check() { if [[ $3 == "$2" ]]; then echo "ok   $1"; else echo "FAIL $1: expected '$2', found '$3'"; exit 1; fi; }
until grep -q '^guest: has joined' console; do
  kill -0 $guest 2>/dev/null || { echo "FAIL the guest ended before it joined"; exit 1; }
  sleep 1
done
check "the cluster has an arm64 node" "arm64 arm64" \
  "$(kubectl get node guest -o json | jq -r '.status.nodeInfo.architecture + " " + .metadata.labels["kubernetes.io/arch"]')"
apply <<'YAML'
apiVersion: v1
kind: Pod
metadata: {name: web, labels: {app: web}}
spec:
  containers:
  - name: main
    image: "@IMAGE@"
    imagePullPolicy: Always
    command: [sh, -c, "echo started; uname -m >/tmp/index.html; exec httpd -f -p 80 -h /tmp"]
    readinessProbe: {tcpSocket: {port: 80}}
---
{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {clusterIP: 10.96.7.7, selector: {app: web}, ports: [{port: 80}]}}
YAML
ready web 180
check "kubectl logs" started "$(k logs web)"
through_service() { k exec web -- timeout 20 wget -qO- http://10.96.7.7/; }
eventually 90 through_service
check "kubectl exec, and a Service of the cluster" aarch64 "$(through_service)"

echo leave >&3
wait $guest
grep -q '^guest: passed' console
