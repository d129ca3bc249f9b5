# A field of a newer API server is named. Under securityContext it keeps a new pod out, and stops none that runs.
# beyond-upstream: it drops such fields in silence
# alone:
# pod NAME SPEC-FIELD
pod() { apply <<<"{apiVersion: v1, kind: Pod, metadata: {name: $1}, spec: {$2, containers: [{name: main, image: '@IMAGE@', command: [sh, -c, \"@IDLE@\"]}]}}"; }
pod old 'securityContext: {runAsGroup: 5}'
ready old

# The node now reads the cluster through a relay that turns two fields into ones that it has never heard of.
lab node stop
cp /etc/kubernetes/kubelet.conf login.conf
kubectl --kubeconfig login.conf proxy --port 8001 >&2 &
python3 "$LAB_HOME/cases/node/rename.py" 8002 8001 runAsGroup=runAsGuild subdomain=newdomain >&2 &
eventually 30 curl -sf http://127.0.0.1:8002/version
jq '.clusters[0].cluster = {server: "http://127.0.0.1:8002"}' login.conf >/etc/kubernetes/kubelet.conf
lab node start

pod plain 'subdomain: shop'
pod confined 'securityContext: {runAsGroup: 5}'
ready plain
finished confined
warning() { k get events --field-selector "reason=UnknownFields,involvedObject.name=$1" -o json | jq -er '.items[0].message'; }
for name in plain old; do
  eventually 30 warning $name
  echo "$name: $(field $name '[.status.phase, .status.containerStatuses[0].restartCount]') $(warning $name)"
done
echo "confined: $(field confined '.status | "\(.phase) \(.reason): \(.message)"')"
