# Jobs and CronJobs run and end, a finished one stays so through a power cut, and a Secret's login pulls the image.
# beyond-upstream: it needs a cluster for these
# alone: --bare
# timeout: 300
# shellcheck source=/dev/null
. "$LAB_HOME/cases/apps/lone.bash"
# pod NAME POLICY [SCRIPT]: notes each run in the file NAME.
pod() {
  echo "spec: {restartPolicy: $2, volumes: [{name: case, hostPath: {path: $PWD}}], containers: [{name: main, image: 'localhost:5000/app:one',
    command: [sh, -c, 'echo ran\$JOB_COMPLETION_INDEX | tee -a /case/$1; ${3:-}'], volumeMounts: [{name: case, mountPath: /case}]}]}"
}
job() { printf -- '---\n{apiVersion: batch/v1, kind: Job, metadata: {name: %s}, spec: {template: {%s}, %s}}\n' "$1" "$(pod "$1" "$2" "${4:-}")" "${3:-}"; }
runs() { for name; do echo "$name: $(sort "$name" | xargs)"; done; }
boot
coracle apply -f - <<<"{apiVersion: batch/v1, kind: CronJob, metadata: {name: tick}, spec: {schedule: '* * * * *', timeZone: UTC,
  jobTemplate: {spec: {template: {$(pod tick Never)}}}}}"
{
  job once Never
  job indexed Never 'completionMode: Indexed, completions: 3, parallelism: 2'
  job failing Never 'backoffLimit: 0' 'sleep 1; exit 3'
  printf -- '---\n{apiVersion: v1, kind: Pod, metadata: {name: bare}, %s}\n' "$(pod bare Never)"
} >jobs.yaml
job brief OnFailure 'ttlSecondsAfterFinished: 1' >"$MANIFESTS/brief.yaml"
coracle apply -f jobs.yaml >&2
echo "applied: $?"
for name in once indexed failing; do coracle rollout status job/$name 2>&1 | tail -1; done
eventually 30 eval 'test -s brief && ! coracle get job/brief'
eventually 30 prints Succeeded coracle get pod bare -o jsonpath='{.status.phase}'
power_cut
boot
coracle apply -f jobs.yaml 2>/dev/null | grep -c unchanged
eventually 90 test -s tick
sleep 2
coracle get jobs once indexed failing | plain | sed -E 's/ [0-9]+[sm]$//'
echo "the log after the power cut: $(coracle logs job/once)"
runs once indexed failing bare brief
coracle get jobs -o name | grep -m1 tick | sed -E 's/[0-9]{8}$/MINUTE/'
coracle delete cronjob/tick
echo "its Jobs and pods: [$(coracle get jobs,pods -o name | grep tick)]"

private=$(python3 -m front --auth basic --login me:word)
login=$(jq -nc --arg host "$private" '{auths: {($host): {username: "me", password: "word"}}}')
version() { workload Deployment private "$1" '' '' 'imagePullSecrets: [{name: login}]' | sed "s/localhost:5000/$private/"; }
version one | put --timeout 1s | tail -1
put <<<"{apiVersion: v1, kind: Secret, metadata: {name: login}, type: kubernetes.io/dockerconfigjson, stringData: {.dockerconfigjson: '$login'}}"
version two | put
echo "pulled: $(coracle exec deployment/private -- cat /note); the word in describe: $(coracle describe secret/login -o json | grep -c "$(printf %s "$login" | base64 -w0)")"
