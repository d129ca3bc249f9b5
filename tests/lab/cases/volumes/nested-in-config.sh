# Volumes can be mounted inside a ConfigMap's or a Secret's, which stays read-only and current.
k create configmap settings --from-literal=level=1 >&2
k create secret generic login --from-literal=word=tulip >&2
apply <<'YAML'
apiVersion: v1
kind: Pod
metadata: {name: app}
spec:
  securityContext: {runAsUser: 1000}
  volumes:
  - {name: settings, configMap: {name: settings}}
  - {name: login, secret: {secretName: login}}
  - {name: cache, emptyDir: {}}
  containers:
  - name: main
    image: @IMAGE@
    command: [sh, -c, "@IDLE@"]
    volumeMounts:
    - {name: cache, mountPath: /etc/app/cache}
    - {name: settings, mountPath: /etc/app/}
    - {name: login, mountPath: /etc/app/deep/login}
    - {name: login, mountPath: /var/run/secrets}
YAML
ready app
look() {
  k exec -i app -- sh <<'SH'
cd /etc/app
echo "level $(cat level) beside $(echo */), with the word $(cat deep/login/word)"
for folder in . cache deep; do touch $folder/new 2>/dev/null && echo "$folder: writable" || echo "$folder: read-only"; done
SH
}
look
k exec app -- stat -c '%n %a' /etc/app /etc/app/deep /var/run/secrets
echo "the token inside the Secret: $(k exec app -- ls /var/run/secrets/kubernetes.io/serviceaccount | xargs)"

k patch configmap settings -p '{"data": {"level": "2"}}' >&2
# Touching the pod spares the wait for the node's next periodic refresh.
k annotate pod app touched=yes >&2
eventually 120 k exec app -- grep 2 /etc/app/level
look
