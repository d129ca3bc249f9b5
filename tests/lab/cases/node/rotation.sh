# Certificates that last 20 seconds rotate while the node serves requests and reports pods, and nothing fails.
# alone: --no-start --config '{"rotateCertificates":true,"serverTLSBootstrap":true,"nodeLeaseDurationSeconds":4}'
# beyond-upstream: upstream asks without pause for certificates this short, and drops its connections at each one
mapfile -d '' controllers <"/proc/$(</run/lab/controllers)/cmdline"
kill "$(</run/lab/controllers)"
"${controllers[@]}" --cluster-signing-duration=20s --controllers=csrsigning,csrapproving,nodelifecycle >/var/log/lab/signer.log 2>&1 &
kubectl create clusterrolebinding renew --group=system:nodes \
  --clusterrole=system:certificates.k8s.io:certificatesigningrequests:selfnodeclient >&2
kubectl get csr --watch --field-selector spec.signerName=kubernetes.io/kubelet-serving -o name |
  xargs -n1 kubectl certificate approve >&2 &

# The node's own certificate is short-lived too.
pki=/etc/kubernetes/pki
openssl req -new -key $pki/kubelet.key -subj /O=system:nodes/CN=system:node:lab-node | base64 -w0 >request
jq -n --rawfile request request '{apiVersion: "certificates.k8s.io/v1", kind: "CertificateSigningRequest", metadata: {name: "first"},
  spec: {$request, signerName: "kubernetes.io/kube-apiserver-client-kubelet", usages: ["digital signature", "client auth"]}}' | kubectl create -f - >&2
kubectl certificate approve first >&2
eventually 60 kubectl wait csr/first --for='jsonpath={.status.certificate}' --timeout=1s
kubectl get csr first -o jsonpath='{.status.certificate}' | base64 -d >$pki/kubelet.crt
lab node start

apply <<'YAML'
apiVersion: v1
kind: Pod
metadata: {name: ticker}
spec: {containers: [{name: main, image: "@IMAGE@", command: [sh, -c, "while :; do echo tick; sleep 0.2; done"]}]}
YAML
ready ticker
verified() { curl -fsm 10 -o /dev/null --cacert $pki/ca.crt --cert $pki/admin.crt --key $pki/admin.key https://10.77.0.1:10250/metrics/resource; }
eventually 60 verified
k logs -f ticker >ticks &
follower=$!
passed=0 failed=0 end=$((SECONDS + 25))
while ((SECONDS < end)); do
  if verified; then ((passed += 1)); else ((failed += 1)); fi
  sleep 0.05
done
echo "requests that checked the certificate: $((passed > 20 ? 20 : passed)) or more, of which failed: $failed"
kill -0 $follower && echo "a log stream went on throughout"
for side in client serving; do
  count=$(grep -c "a new $side certificate" /var/log/lab/node.log)
  echo "$side certificate rotated twice or more, and not in a storm: $((count >= 2 && count < 15))"
done
echo "the first certificate has expired: $(openssl x509 -in $pki/kubelet.crt -checkend 0 >/dev/null || echo yes)"
echo "refused requests: $(kubectl get --raw /api/v1/nodes/lab-node/proxy/metrics | grep -c 'rest_client_requests_total{code="401"')"
k run after --image="$IMAGE" --restart=Never --command -- true >&2
finished after
echo "a new pod: $(field after .status.phase); files kept: $(find /var/lib/kubelet/pki -name 'kubelet-client-2*' | wc -l)"
