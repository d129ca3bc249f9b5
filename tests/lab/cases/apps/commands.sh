# apply, get, scale and delete check first, show a diff, prune, and give each kind its pods' names and its ports.
# beyond-upstream: it needs a cluster for these
# alone: --bare
# timeout: 300
# shellcheck source=/dev/null
. "$LAB_HOME/cases/apps/lone.bash"
boot
map() { printf -- '---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: %s}, data: {colour: %s}}\n' "$@"; }
ingress='{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: web}}'
echo "== nothing changes unless all is good"
{ map early red; workload Deployment web one 'replicas: many'; } | put
{ map early red; service a NodePort 'port: 80, nodePort: 30001'; service b NodePort 'port: 80, nodePort: 30001'; } | put
put <<<"$ingress"
coracle get configmaps,services 2>&1

echo "== a folder"
mkdir chart
{ map first red; workload Deployment web one '' 'envFrom: [{configMapRef: {name: first}}]'; service web; } >chart/web.yaml
{ workload DaemonSet agent one; workload ReplicaSet set one; workload StatefulSet db one 'replicas: 2'; } | sed 's/$/\r/' >chart/more.yml
echo "$ingress" >chart/ingress.yaml
coracle apply -f chart -n shop 2>/dev/null | grep -v ready
coracle get pods -A -o name | plain | sed -E 's/(agent|set)-.{5}$/\1-POD/' | xargs
echo "by name: $(coracle exec -n shop db-0 -- wget -qO- http://web/note)"
coracle get deploy,sts,ds -n shop | plain | sed -E 's/ [0-9]+s$//'
coracle get po -n shop -l 'app in (db)' -o jsonpath='{range .items[*]}{.metadata.name} {.status.phase}{"\n"}{end}'
"$LAB_NODE" get deployment/web -n shop -w >watched &
coracle scale deployment/web --replicas 2 -n shop
eventually 30 grep -q 2/2 watched
kill $!

echo "== a dry run, and pruning"
next() { map second green; workload Deployment web "$1" '' 'envFrom: [{configMapRef: {name: second}}]'; service web; }
next two | coracle apply -n shop --prune --dry-run -f - | grep -E '^[a-z]|^[-+].*(image|colour)' | plain | grep -v app:one
echo "still there: $(coracle get ds,cm -n shop -o name | xargs)"
next bad | coracle apply -n shop --prune --timeout 1s -f - 2>/dev/null | grep pruned
next two | coracle apply -n shop --prune -f - 2>/dev/null | grep pruned
coracle get deploy,sts,ds,cm -n shop -o name | xargs

echo "== a policy, with a namespace that has no manifest"
workload Deployment client one | put
reach() { coracle exec deployment/client -- timeout 2 wget -qO- http://web.shop/note 2>/dev/null || echo blocked; }
policy() {
  put -n shop <<<"{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: only}, spec: {podSelector: {},
    ingress: [{from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: $1}}}]}]}}"
}
policy other
reach
policy default
reach
coracle exec deployment/client -- sh -c 'until [ -e /tmp/enough ]; do timeout 5 wget -qO- http://web.shop/note || echo blocked; done >/tmp/seen 2>&1 &'
lab node kill
boot
coracle rollout status deployment/client >&2
echo "through a restart of the daemon: $(coracle exec deployment/client -- sh -c 'sleep 1; touch /tmp/enough; sort -u /tmp/seen')"

echo "== a LoadBalancer leaves the host its ports"
echo host >note
busybox httpd -f -p 22 &
eventually 10 note 22
service client LoadBalancer 'port: 22' | put
note 22
service client LoadBalancer 'port: 81' | put
note 81
kill $!

echo "== deleting"
coracle delete namespace shop | sort
coracle delete deployment/absent 2>&1
echo "exit $?; pods: $(coracle get pods -A -o name | plain)"
