# A Secret's key that is not text keeps its container waiting and is never changed to fit; its other keys serve as usual.
printf '\xff\xfe' >binary
k create secret generic keys --from-file=binary --from-literal=word=tulip >&2
for key in word binary; do
  apply <<YAML
apiVersion: v1
kind: Pod
metadata: {name: $key}
spec:
  restartPolicy: Never
  containers:
  - {name: main, image: "@IMAGE@", command: [sh, -c, 'echo \$VALUE'], env: [{name: VALUE, valueFrom: {secretKeyRef: {name: keys, key: $key}}}]}
YAML
done
finished word
echo "word: $(k logs word)"
await binary '.status.containerStatuses[0].state.waiting.reason // "" | endswith("Error")'
echo "binary: $(field binary '.status | "\(.phase), names UTF-8: \(.containerStatuses[0].state.waiting.message | contains("UTF-8"))"')"
