# What is good in a refused file runs, what ran from it runs on, and data is not handed to a stranger.
# beyond-upstream: it takes only Pods from files, and has no claims without a cluster
# alone: --bare
# shellcheck source=/dev/null
. "$LAB_HOME/cases/apps/lone.bash"
# pod NAME [CONTAINER-FIELDS]
pod() { printf -- '---\n{apiVersion: v1, kind: Pod, metadata: {name: %s}, spec: {containers: [{name: main, image: "localhost:5000/app:one", command: [sh, -c, "%s"], %s}]}}\n' "$1" "$IDLE" "${2:-}"; }
mark() { echo "env: [{name: MARK, value: $1}]"; }
marks() { grep -shz ^MARK= /proc/[0-9]*/environ | sort -uz | xargs -0; }
{ pod a "$(mark a1)"; pod b "$(mark b1)"; } >"$MANIFESTS/two.yaml"
boot
eventually 60 prints 'MARK=a1 MARK=b1' marks
lab node stop
{ pod a "$(mark a2)"; pod b 'ports: none'; } >"$MANIFESTS/two.yaml"
boot
eventually 60 prints 'MARK=a2 MARK=b1' marks
sleep 3
echo "one pod edited and one mistyped while the daemon was away: $(marks)"

service first NodePort 'port: 80, nodePort: 30080' | put
{
  service second NodePort 'port: 80, nodePort: 30080'
  printf -- '---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: words}, data: {WORD: tulip}}\n'
  pod c 'envFrom: [{configMapRef: {name: words}}]'
} >"$MANIFESTS/clash.yaml"
eventually 60 coracle exec c -- true
echo "a static pod beside a refused Service: $(coracle exec c -- env | grep ^WORD=)"

volume() { echo "{apiVersion: v1, kind: PersistentVolume, metadata: {name: disk}, spec: {storageClassName: own, capacity: {storage: 1Gi}, accessModes: [ReadWriteOnce], hostPath: {path: $PWD/$1}}}"; }
claim() { echo "{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: $1}, spec: {storageClassName: own, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}}"; }
volume one | put
claim mine | put
eventually 30 prints disk coracle get pvc mine -o jsonpath='{.spec.volumeName}'
echo "a new path for a bound volume: $(volume two | put | tail -n 1)"
coracle delete pvc/mine
claim other | put --wait=false
echo "after its claim has gone: $(coracle get pv disk -o jsonpath='{.status.phase}'), and the next claim has [$(coracle get pvc other -o jsonpath='{.spec.volumeName}')]"

echo "a Job that is deleted as it ends: $(put <<<"{apiVersion: batch/v1, kind: Job, metadata: {name: brief}, spec: {ttlSecondsAfterFinished: 0,
  template: {spec: {restartPolicy: Never, containers: [{name: main, image: 'localhost:5000/app:one', command: ['true']}]}}}}")"
