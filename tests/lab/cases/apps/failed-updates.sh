# A failed update leaves a working version up or brings it back, unless it could write data. An undo works offline.
# beyond-upstream: it stops a pod before it has the next image, and undoes nothing
# alone: --bare
# timeout: 300
# shellcheck source=/dev/null
. "$LAB_HOME/cases/apps/lone.bash"
boot
echo "== a host port"
solo() { workload Deployment solo "$1" "progressDeadlineSeconds: ${2:-60}" 'ports: [{containerPort: 8080, hostPort: 8081}]'; }
solo one | put
first=$(coracle get pods -o name)
solo absent | put --timeout 2s | sed -E 's/(app:absent): .*;/\1: …;/'
echo "serving $(note 8081), in the same pod: $(coracle get pods -o name | grep -cx "$first")"
solo bad 3 | put | sed -E 's/(Readiness probe failed).*;/\1…;/'
echo "serving $(note 8081)"
coracle rollout history deployment/solo | plain
echo "its log: $(coracle rollout history deployment/solo --revision 3 | tail -1)"
echo "told by get: $(coracle get deployments 2>&1 | grep -c 'rolled back'), doctor: $(coracle doctor | grep -c 'rolled back')"
echo "describe: $(coracle describe deployment solo | grep -c RolledBack); $(curl -s http://127.0.0.1:10255/metrics | grep ^coracle_rollouts)"

echo "== an undo that does not help, since the fault is in a ConfigMap"
tuned() {
  echo "{apiVersion: v1, kind: ConfigMap, metadata: {name: tuned}, data: {NOTE: $1}}"
  workload Deployment tuned one "strategy: {type: Recreate}, progressDeadlineSeconds: $2" \
    "envFrom: [{configMapRef: {name: tuned}}], env: [{name: CHECKSUM, value: $1}]" | sed 's|grep -q bad /note|env \| grep -q NOTE=bad|'
}
tuned good 60 | put
tuned bad 3 | put | grep -oE 'which is not ready either|^exit.*'
coracle delete deployment/tuned >&2

echo "== a claim"
claim='volumeClaimTemplates: [{metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}}]'
store() { workload StatefulSet store "$1" "$claim" 'volumeMounts: [{name: data, mountPath: /data}]'; service store NodePort 'port: 80, nodePort: 30080'; }
store one | put
store bad | put --timeout 3s | sed -E 's/(Readiness probe failed)[^;]*;/\1…;/'
echo "running $(coracle exec store-0 -- cat /note)"
coracle rollout undo statefulset/store
coracle rollout status statefulset/store 2>/dev/null
echo "serving $(note 30080)"

echo "== no request fails through a restart of the workload, and of the daemon"
site() { workload Deployment site "$1" '' 'imagePullPolicy: Always' | sed 's/periodSeconds: 1/periodSeconds: 20/'; service site LoadBalancer 'port: 8082'; }
site one | put
until [[ -e enough ]]; do note 8082 || echo nothing; sleep 0.02; done >seen &
coracle rollout restart deployment site
coracle rollout status deployment/site 2>/dev/null
site two | put
eventually 30 prints 1 eval 'coracle get pods -l app=site -o name | wc -l'
pods=$(coracle get pods -o name)
lab node kill
boot
coracle rollout status deployment/site 2>/dev/null
sleep 1
touch enough
wait $!
echo "answers: $(sort -u seen | xargs); other pods than before: [$(coracle get pods -o name | grep -vxF "$pods")]"

echo "== an undo with no registry"
coracle delete deployment/solo statefulset/store
coracle images prune --all >&2
lab registry kill
coracle rollout undo deployment/site
coracle rollout status deployment/site --timeout 60s 2>/dev/null
eventually 10 prints one note 8082
echo "serving one"
