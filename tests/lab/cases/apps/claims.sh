# A claim outlives all but a command that names it, and its pods wait while its disk is away.
# beyond-upstream: it has no claims without a cluster
# alone: --bare
# timeout: 300
# shellcheck source=/dev/null
. "$LAB_HOME/cases/apps/lone.bash"
mkdir -p /etc/coracle real-disk/claims disk
echo "applications: {claimsFolder: $PWD/disk/claims}" >/etc/coracle/config.yaml
claim() { printf -- '---\n{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: %s}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}}\n' "$1"; }
app() { claim "$1"; workload Deployment "$1" one '' 'volumeMounts: [{name: data, mountPath: /data}]' \
  "securityContext: {runAsUser: 1000}, volumes: [{name: data, persistentVolumeClaim: {claimName: $1}}]"; }
kept() { echo "$1: $(cd real-disk/claims && grep -r . | sort | xargs)"; }
fill() { eventually 60 coracle exec "deployment/$1" -- sh -c 'echo precious >/data/note'; }
no_pods() { prints '' coracle get pods -o name; }
boot

echo "== with its disk away, no folder is made"
app db | put --timeout 2s | grep -oE 'is that disk mounted|^exit.*'
echo "on the mount point: [$(ls disk)]"
mount --bind real-disk disk
fill db
coracle delete pvc/db 2>&1 | plain
app db | coracle delete -f -
kept deleted
app db | put

echo "== a power cut, after which the disk is late"
power_cut
mountpoint -q disk && umount disk
boot
eventually 30 eval "coracle describe db | grep -q 'is that disk mounted'"
echo "$(coracle get pvc db -o jsonpath='{.status.phase}'); doctor: $(coracle doctor | grep -c 'its pods wait'); on the mount point: [$(ls disk)]"
mount --bind real-disk disk
eventually 60 prints precious coracle exec deployment/db -- cat /data/note
app db | coracle delete -f - --claims
kept 'with --claims'

echo "== a file that goes"
app filed >"$MANIFESTS/filed.yaml"
fill filed
rm "$MANIFESTS/filed.yaml"
eventually 30 no_pods
kept 'its file is gone'
app other | put
fill other
coracle delete pvc/filed
kept 'by its name'

echo "== reset"
lab node stop
coracle reset --yes --grace 0 --keep-images | grep Claims
kept reset
boot
coracle get deployments,pvc -o name
lab node stop
coracle reset --yes --claims | grep Claims
kept 'reset --claims'
