# A credential provider that asks for it gets a token of the pod's service account, and the annotations that it names.
# alone: --no-start
python3 -c 'import images; images.push_note("one:1", "pulled")'
private=$(python3 -m front --auth bearer --login robot:issued)
mkdir bin
cat >bin/issuer <<SH
#!/bin/bash
cat >>$PWD/requests
jq -n '{apiVersion: "credentialprovider.kubelet.k8s.io/v1", kind: "CredentialProviderResponse",
  cacheKeyType: "Registry", auth: {"$private": {username: "robot", password: "issued"}}}'
SH
chmod +x bin/issuer
cat >providers.yaml <<YAML
apiVersion: kubelet.config.k8s.io/v1
kind: CredentialProviderConfig
providers:
- name: issuer
  apiVersion: credentialprovider.kubelet.k8s.io/v1
  matchImages: ["$private"]
  defaultCacheDuration: 1h
  tokenAttributes:
    serviceAccountTokenAudience: registry
    cacheType: ServiceAccount
    requireServiceAccount: true
    requiredServiceAccountAnnotationKeys: [lab.test/role]
YAML
kubectl create clusterrole audience --verb=get --resource=serviceaccounts --dry-run=client -o json |
  jq '.rules += [{apiGroups: [""], resources: ["registry"], verbs: ["request-serviceaccounts-token-audience"]}]' | kubectl apply -f - >&2
kubectl create clusterrolebinding audience --clusterrole=audience --group=system:nodes >&2
k create serviceaccount puller >&2
k annotate serviceaccount puller lab.test/role=reader lab.test/other=unasked >&2
LAB_NODE_FLAGS="--image-credential-provider-config=$PWD/providers.yaml --image-credential-provider-bin-dir=$PWD/bin" \
  lab node start
run() {
  k run "$1" --image="$private/one:1" --image-pull-policy=Always --restart=Never \
    --overrides="{\"spec\": {\"serviceAccountName\": \"$2\"}}" >&2
}
for pod in first second; do
  run $pod puller
  finished $pod
  echo "$pod: $(k logs $pod)"
done
run unannotated default
await unannotated '.status.containerStatuses[0].state.waiting.reason | IN("ErrImagePull", "ImagePullBackOff")'
echo "without the annotation: pull fails"
jq -c '[.serviceAccountAnnotations, (.serviceAccountToken | split(".")[1] | gsub("-"; "+") | gsub("_"; "/") | @base64d | fromjson
  | .aud, .sub, ."kubernetes.io".pod.name)]' requests
