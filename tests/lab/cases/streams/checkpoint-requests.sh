# Who may ask for a checkpoint, and the answers to requests that get none. tests/guest/tools takes real ones.
apply <<'YAML'
apiVersion: v1
kind: Pod
metadata: {name: box}
spec:
  containers:
  - {name: main, image: "@IMAGE@", command: [sh, -c, "@IDLE@"]}
  - {name: unborn, image: localhost:5000/absent:1, imagePullPolicy: Never}
YAML
for right in proxy checkpoint; do
  k create serviceaccount "$right" >&2
  kubectl create clusterrole "$NS-$right" --verb=create --resource="nodes/$right" >&2
  kubectl create clusterrolebinding "$NS-$right" --clusterrole="$NS-$right" --serviceaccount="$NS:$right" >&2
  eventually 30 kubectl auth can-i create nodes --subresource="$right" --as="system:serviceaccount:$NS:$right"
done
await box 'any(.status.containerStatuses[]?; .state.running)'

# ask USER METHOD PATH: the status, and the answer up to its details.
ask() {
  local status
  status=$(curl -sk -o answer -w '%{http_code}' -X "$2" -H "Authorization: Bearer $(k create token "$1")" "https://10.77.0.1:10250/checkpoint/$NS/$3")
  echo "$1 $2 $3: $status $(sed "s/ (.*//; s/$NS/NS/" answer)"
}
ask proxy POST box/main
ask checkpoint GET box/main
ask checkpoint POST nobody/main
ask checkpoint POST box/nothing
ask checkpoint POST 'box/main?timeout=soon'
ask checkpoint POST 'box/main?timeout=-1'
ask checkpoint POST box/unborn
