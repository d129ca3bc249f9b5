# Files in the manifests folder work as apply does, and a refusal shows in get, describe, doctor and a metric.
# beyond-upstream: it takes only Pods from files
# alone: --bare
# timeout: 300
# shellcheck source=/dev/null
. "$LAB_HOME/cases/apps/lone.bash"
web=$MANIFESTS/web.yaml
version() { workload Deployment web "$@"; service web NodePort 'port: 80, nodePort: 30080'; }
refused() { curl -s http://127.0.0.1:10255/metrics | awk '/^coracle_manifests_refused/ {print $2}'; }
pods() { coracle get pods -o name 2>/dev/null; }
version one >"$web"
boot
eventually 60 prints one note 30080
address=$(coracle get service web -o jsonpath='{.spec.clusterIP}')
first=$(pods)

echo "== a refused edit"
version two 'replicas: -1' >"$web"
eventually 30 prints 1 refused
coracle get deployments 2>&1 >/dev/null | plain
for command in 'describe deployment/web' 'describe web' doctor; do
  # shellcheck disable=SC2086
  echo "$command: $(coracle $command | grep -c spec.replicas)"
done
coracle check "$web" 2>/dev/null
echo "check: $?"
version two | put
echo "== empty, through a power cut"
: >"$web"
power_cut
boot
eventually 60 prints one note 30080
echo "the same pod and address: $([[ "$(pods) $(coracle get svc web -o jsonpath='{.spec.clusterIP}' 2>/dev/null)" == "$first $address" ]] && echo yes)"
version two >"$web"
eventually 60 prints two note 30080
echo "refused: $(refused)"

echo "== a second file that wants the same"
service other NodePort 'port: 80, nodePort: 30080' >"$MANIFESTS/other.yaml"
workload Deployment web one >"$MANIFESTS/copy.yaml"
eventually 30 prints 2 refused
coracle get services 2>&1 >/dev/null | plain
rm "$MANIFESTS/copy.yaml"

echo "== renamed, disabled and commented out"
eventually 30 prints 1 eval 'pods | wc -l'
second=$(pods)
mv "$web" "$MANIFESTS/renamed.yaml"
eventually 30 eval 'coracle describe deployment/web | grep -q renamed.yaml'
echo "the same pod: $(pods | grep -cx "$second")"
mv "$MANIFESTS/renamed.yaml" "$web.disabled"
eventually 30 prints '' pods
echo "left: $(coracle get all -o name | xargs); refused: $(refused)"
workload Deployment web one >"$web"
eventually 30 coracle exec deployment/web -- true
sed -i 's/^/# /' "$web"
eventually 30 prints '' pods
echo "commented out: [$(coracle get deployments -o name)]"

echo "== a failed version's ConfigMap has a new name, its Secret's file breaks, and the folder is late at a boot"
secret='{apiVersion: v1, kind: Secret, metadata: {name: word}, stringData: {word: tulip}}'
echo "$secret" >"$MANIFESTS/secret.yaml"
configured() {
  echo "{apiVersion: v1, kind: ConfigMap, metadata: {name: of-$1}}"
  workload Deployment web "$1" 'progressDeadlineSeconds: 8, strategy: {type: Recreate}' "envFrom: [{configMapRef: {name: of-$1}}, {secretRef: {name: word}}]"
}
runs() { eventually 60 prints "$1 word=tulip" coracle exec deployment/web -- sh -c 'cat /note; env | grep ^word='; }
configured one >"$web"
eventually 60 coracle rollout status deployment/web
configured bad >"$web"
eventually 60 eval 'coracle describe deployment/web | grep -q RolledBack'
runs one
: >"$MANIFESTS/secret.yaml"
power_cut
mv "$MANIFESTS" away
boot
runs one
mv away "$MANIFESTS"
eventually 30 prints 1 refused
configured two >"$web"
runs two
eventually 30 prints configmap/of-two coracle get configmaps -o name
echo "the old version had all that it needed"
sed -i 's/^/# /' "$web"

echo "== check"
for text in "$(cat "$web")" '{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: web}}' "$(version one)"; do
  coracle check - <<<"$text" 2>&1 >/dev/null
  echo "exit $?"
done
