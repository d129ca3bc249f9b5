# A cluster's pod with hostUsers: false is root only to itself, reads its token and Secret, and its execs are mapped too.
# beyond-upstream: the lab's containerd has no user namespaces
# since: 1.33, for hostUsers
k create secret generic login --from-literal=word=tulip >&2
apply <<'YAML'
apiVersion: v1
kind: Pod
metadata: {name: mapped}
spec:
  hostUsers: false
  volumes: [{name: login, secret: {secretName: login, defaultMode: 0400}}, {name: scratch, emptyDir: {}}]
  containers:
  - name: main
    image: @IMAGE@
    command: [sh, -c, "@IDLE@"]
    env: [{name: MARK, value: @NS@}]
    volumeMounts: [{name: login, mountPath: /login}, {name: scratch, mountPath: /scratch}]
YAML
ready mapped
process=$(grep -slzx "MARK=$NS" /proc/[0-9]*/environ | head -1)
echo "on the host: $( (($(stat -c %u "${process%/*}") >= 65536)) && echo "an unprivileged user")"
# shellcheck disable=SC2016
k exec mapped -- sh -c 'id -u; awk "{print \$1, \$3}" /proc/self/uid_map; cat /login/word; echo; touch /scratch/own && echo wrote
  test -s /var/run/secrets/kubernetes.io/serviceaccount/token && echo token'
