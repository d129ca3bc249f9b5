# Each kind does on one box what it does in a cluster: edits reach pods, volumes bind, and an evicted pod comes back to its data.
# beyond-upstream: it needs a cluster for these
# alone: --bare
# timeout: 300
# shellcheck source=/dev/null
. "$LAB_HOME/cases/apps/lone.bash"
object() { printf -- '---\n{apiVersion: v1, kind: %s, metadata: {name: %s}, %s}\n' "$@"; }
in_db() { coracle exec db-0 -- sh -c "$1"; }
terms='accessModes: [ReadWriteOnce], storageClassName: manual'
db() {
  object ConfigMap settings "data: {colour: $1}"
  object PersistentVolume disk "spec: {$terms, capacity: {storage: 1Gi}, hostPath: {path: $PWD/disk}}"
  object Service db 'spec: {clusterIP: None, selector: {app: db}}'
  object Service alias 'spec: {type: ExternalName, externalName: db-0.db.default.svc.cluster.local}'
  object Service outside 'spec: {ports: [{port: 80}]}'
  object Endpoints outside 'subsets: [{addresses: [{ip: 10.77.0.1}], ports: [{port: 8090}]}]'
  workload StatefulSet db one \
    "serviceName: db, volumeClaimTemplates: [{metadata: {name: data}, spec: {$terms, resources: {requests: {storage: 1Mi}}}}]" \
    'volumeMounts: [{name: data, mountPath: /data}, {name: settings, mountPath: /settings}, {name: scratch, mountPath: /scratch}]' \
    'volumes: [{name: settings, configMap: {name: settings}}, {name: scratch, emptyDir: {sizeLimit: 1Mi}}]'
}
echo host >note
busybox httpd -p 8090
boot
db red | put
# shellcheck disable=SC2016
in_db 'echo precious >/data/note; echo "$(hostname -f) $OUTSIDE_SERVICE_PORT $(wget -qO- alias:8080/note) $(wget -qO- outside/note)"'
echo "on the volume: $(cat disk/note)"
db green | put
eventually 30 prints green in_db 'cat /settings/colour'
echo "the edit has reached the same pod: $(coracle rollout history sts/db | grep -c app:one) revision"

echo "== more pods, of which one gets a folder, and fewer"
coracle scale sts db --replicas=2
coracle rollout status sts/db 2>/dev/null
coracle scale sts db --replicas=1
eventually 30 prints pod/db-0 coracle get pods -o name
coracle get pvc -o jsonpath='{range .items[*]}{.metadata.name} {.status.phase} {.spec.volumeName}{"\n"}{end}' | sed -E 's/pvc-.*/a folder/'

echo "== an eviction, and a deleted pod"
in_db 'head -c 2m /dev/zero >/scratch/big'
eventually 90 in_db 'test ! -e /scratch/big'
in_db 'cat /data/note; touch /scratch/old'
coracle delete pod db-0 2>/dev/null
eventually 30 in_db 'test ! -e /scratch/old'
in_db 'cat /data/note'

echo "== a Pod's labels change in place"
pod() { echo "{apiVersion: v1, kind: Pod, metadata: {name: lone, labels: {app: $1}}, spec: {containers: [{name: main,
  image: 'localhost:5000/app:$2', command: [sh, -c, \"httpd -p 8080 -h /; $IDLE\"]}]}}"; }
container() { coracle get pod lone -o jsonpath='{.status.containerStatuses[0].containerID}'; }
{ pod other one; service lone NodePort 'port: 80, nodePort: 30080'; } | put
first=$(container)
echo "selected: [$(note 30080)]"
pod lone one | put
eventually 10 note 30080
pod lone absent | put --timeout 1s | tail -1
echo "selected: [$(note 30080)]; the same container: $(container | grep -cx "$first")"
pod lone two | put
eventually 10 prints two note 30080

echo "== a version with no probe that crashes at once takes no traffic"
crashing() { workload Deployment web "$1" | sed -E 's/readinessProbe: .*//; s/grep -q bad .note \|\| httpd -p 8080 -h .tmp/httpd -p 8080 -h \/tmp; grep -q bad \/note \&\& sleep 1 \&\& exit 1/'; }
{ crashing one; service web NodePort 'port: 80, nodePort: 30081'; } | put
until [[ -e enough ]]; do note 30081 || echo nothing; sleep 0.05; done >seen &
crashing bad | put --timeout 6s | tail -1
touch enough
wait $!
echo "answers: $(sort -u seen | xargs)"
