# Projected trust bundles and pod certificates, which are on by default from 1.37.
# alone: --gates ClusterTrustBundle,ClusterTrustBundleProjection,PodCertificateRequest --apis certificates.k8s.io/v1alpha1,certificates.k8s.io/v1beta1
# since: 1.34, for PodCertificateRequests
for name in red blue; do
  openssl req -x509 -newkey ed25519 -nodes -subj /CN=$name -keyout $name.key -out $name.crt 2>/dev/null
done
# bundle NAME LIVE FILE...
bundle() {
  cat "${@:3}" | jq -Rs --arg name "lab.test:id:$1" --arg live "$2" '{apiVersion: "certificates.k8s.io/v1beta1", kind: "ClusterTrustBundle",
    metadata: {$name, labels: {$live}}, spec: {signerName: "lab.test/id", trustBundle: .}}' | kubectl create -f - >&2
}
bundle one yes red.crt
bundle both yes blue.crt red.crt
bundle old no /etc/kubernetes/pki/ca.crt
# pod NAME SOURCES
pod() {
  apply <<<"{apiVersion: v1, kind: Pod, metadata: {name: $1}, spec: {securityContext: {runAsUser: 7}, volumes: [{name: id, projected: {sources: [$2]}}],
    containers: [{name: main, image: '@IMAGE@', command: [sh, -c, \"@IDLE@\"], volumeMounts: [{name: id, mountPath: /id}]}]}}"
}
pod trusts "{clusterTrustBundle: {path: named, name: 'lab.test:id:one'}}, {clusterTrustBundle: {path: optional, name: absent, optional: true}},
  {clusterTrustBundle: {path: selected, signerName: lab.test/id, labelSelector: {matchExpressions: [{key: live, operator: NotIn, values: ['no']}]}}}"
pod lacks "{clusterTrustBundle: {path: none, signerName: lab.test/other, labelSelector: {}}}"
pod signed "{podCertificate: {signerName: lab.test/id, keyType: ED25519, maxExpirationSeconds: 90000, credentialBundlePath: bundle, keyPath: key, certificateChainPath: chain}}"
pod denied "{podCertificate: {signerName: lab.test/id, keyType: ECDSAP256, keyPath: key}}"

request() { k get podcertificaterequests -o json | jq -e --arg pod "$1" '.items[] | select(.spec.podName == $pod)'; }
# answer POD TYPE [JQ]
answer() {
  request "$1" | jq --arg type "$2" --rawfile chain chain.crt ".status = {conditions: [{\$type, status: \"True\", reason: \"Lab\", message: \"so\",
    lastTransitionTime: (now | todate)}]} | ${3:-.}" | k replace --subresource=status -f - >&2
}
eventually 60 request signed
eventually 60 request denied
echo "request: $(request signed | jq -c '[.metadata.ownerReferences[0].name, (.spec | .signerName, .serviceAccountName, .nodeName, .maxExpirationSeconds)]')"
request signed | jq -r '"-----BEGIN PUBLIC KEY-----\n\(.spec.pkixPublicKey)\n-----END PUBLIC KEY-----"' >public.pem
openssl x509 -new -subj /CN=signed -force_pubkey public.pem -key red.key -days 1 -out chain.crt
from=$(date +%s -d "$(openssl x509 -in chain.crt -noout -startdate | cut -d= -f2)")
until=$(date +%s -d "$(openssl x509 -in chain.crt -noout -enddate | cut -d= -f2)")
answer signed Issued ".status += {certificateChain: \$chain, notBefore: ($from | todate), beginRefreshAt: ($from + 1800 | todate), notAfter: ($until | todate)}"
answer denied Denied

ready trusts
for file in named selected optional; do
  echo "$file: $(k exec trusts -- cat /id/$file | openssl storeutl -noout -text /dev/stdin 2>/dev/null | grep -oP 'Subject: CN ?= ?\K.*' | sort | xargs)"
done
ready signed
k exec signed -- sh -c 'cd /id; stat -Lc "%n %a %u" bundle chain key; cat key chain | cmp - bundle && echo the bundle is the key and the chain'
[[ $(k exec signed -- cat /id/key | openssl pkey -pubout) == "$(<public.pem)" && $(k exec signed -- cat /id/chain) == "$(<chain.crt)" ]] && echo "both are the request's"
warning() { k get events --field-selector "reason=FailedMount,involvedObject.name=$1" -o json | grep -oE "$2" | head -1 | grep .; }
eventually 60 warning lacks 'matched zero ClusterTrustBundles'
eventually 60 warning denied 'denied.*Lab'
echo "without a bundle: $(field lacks .status.phase); denied: $(field denied .status.phase), after $(request denied | jq -s length) request"
