# The commands for a box's pods and images, names in the shell, and a token that opens only the metrics.
# beyond-upstream: it has no such commands
# alone: --bare
# shellcheck source=/dev/null
. "$LAB_HOME/cases/standalone/standalone.bash"
import_image
start_registry
mkdir -p pods /etc/coracle
echo "metricsTokenFile: $PWD/token" >/etc/coracle/config.yaml
openssl rand -hex 16 >token
{
  manifest web Always "echo hello | tee /tmp/index.html; httpd -p 8080 -h /tmp; $IDLE" 'ports: [{name: http, containerPort: 8080, hostPort: 8081}],
    resources: {limits: {memory: 64Mi}}, readinessProbe: {httpGet: {port: http}, periodSeconds: 1}' | sed 's/{name: web}/{name: web, labels: {app: web}}/'
  manifest other Always "echo other; $IDLE"
  echo '---
{apiVersion: v1, kind: Service, metadata: {name: shop}, spec: {selector: {app: web}, ports: [{port: 80, targetPort: http}]}}'
  cat <<YAML
---
{apiVersion: v1, kind: Secret, metadata: {name: login}, stringData: {word: hidden}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: front}
spec:
  replicas: 2
  selector: {matchLabels: {app: front}}
  template:
    metadata: {labels: {app: front}}
    spec:
      containers: [{name: main, image: "$IMAGE", command: [sh, -c, "echo front | tee /tmp/index.html; httpd -h /tmp; $IDLE"], livenessProbe: {tcpSocket: {port: 80}}}]
YAML
} >pods/web.yaml
start() {
  "$LAB_NODE" --pod-manifest-path="$PWD/pods" --fail-swap-on=false --hostname-override=box --image-gc-high-threshold=100 >>node.log 2>&1 &
  node=$!
}
start
eventually 60 coracle exec web -- wget -qO- 127.0.0.1:8080
eventually 60 coracle exec other true
coracle rollout status deploy/front >&2

echo '== describe, events, logs, top'
coracle describe pod web | grep -E '^(File|Labels):|^ +(port|mount|limits|readiness) ' | sed "s|$PWD|.|; s/  */ /g"
coracle describe deploy/front | grep -E '^(Kind|Ready):|^ +liveness |SuccessfulCreate| Running ' | sed -E 's/front-[a-z0-9-]+/POD/; s/[0-9]+s ago//; s/ +/ /g'
coracle describe svc shop | grep -E '^(Selector|Endpoints):' | sed -E 's/[0-9.]{7,}/IP/; s/ +/ /g'
coracle describe secret/login | tail -2
coracle events --for pod/web --types Normal -o json | jq -c '[.kind, .items[].reason]'
coracle get events -l app=front --no-headers | awk '{ print $3 }' | sort | uniq -c | xargs
coracle events -A -w >watched &
coracle logs -l app=web --prefix
coracle logs deploy/front --all-pods | sed -E 's/front-[a-z0-9-]+/POD/'
coracle top pods -A -l app=web | awk '{ print $2 }' | xargs

echo '== cp'
mkdir -p 'up/a b' && head -c 3000000 /dev/urandom >'up/a b/data' && ln -s /etc/passwd up/link && echo note >up/-note
coracle cp up web:/tmp && coracle cp ./up/-note default/web:/tmp/renamed
coracle cp web:/tmp/up down 2>&1 && cmp {up,down}'/a b/data' && coracle cp pod/web:/tmp/renamed down && cat down/renamed
coracle cp deploy/front:/tmp/index.html page && cat page
coracle cp web:/missing nothing 2>/dev/null
echo "a missing file: exit $?, $(find . -name nothing | wc -l) made"

echo '== port-forward'
coracle port-forward web 9001:http 9002:1 >forwards 2>&1 &
coracle port-forward svc/shop 9003:80 >/dev/null &
eventually 30 grep -q 9002 forwards
curl -s 127.0.0.1:9002 || echo "a closed port: $(eventually 10 grep -q error forwards && echo reported)"
curl -s '127.0.0.1:9001/up/a%20b/data' | cmp - 'up/a b/data' && head -1 forwards
eventually 30 curl -sf 127.0.0.1:9003
curl -s 127.0.0.1:9003
coracle port-forward deploy/front 9004:80 >/dev/null &
eventually 30 curl -sf 127.0.0.1:9004
coracle rollout restart deploy/front >&2 && coracle rollout status deploy/front >&2
echo "after a rollout: $(curl -s 127.0.0.1:9004)"
coracle port-forward svc/shop 9005:8080 2>&1

echo '== debug'
echo 'pidof httpd >/dev/null && echo sees httpd; exit 7' | coracle debug web -qi --image "$IMAGE" --target main -- sh
echo "exit $?"
coracle debug web -q --attach -c look --env WORD=seen --image "$IMAGE" -- sh -c 'env | grep WORD'
coracle debug web -q -c look --image "$IMAGE" 2>&1
coracle debug web -q --image localhost:5000/none:1 2>&1 | grep -o 'cannot start'
eventually 10 grep -q 'Started container look' watched
coracle debug deploy/front -q --attach --image "$IMAGE" -- wget -qO- http://shop
coracle debug other -q -c stay --image "$IMAGE" -- sh -c "echo still here; $IDLE"
kill -KILL $node; wait $node 2>/dev/null
start
eventually 30 coracle exec other -c stay true
eventually 30 coracle exec other -- wget -qO- http://shop
echo "after the node's restart: $(coracle logs other -c stay)"
echo "the pod: $(coracle pods | awk '$2 == "web-box" { print $3, $4, $5 }')"

echo '== login, images'
python3 -c 'import images; images.push_note("kept:1", "first")'
for auth in basic bearer; do
  front=$(python3 -m front --auth $auth --login ann:secret)
  echo guess | coracle login -u ann --password-stdin "$front" >&2
  echo "$auth, a wrong password: exit $?"
  echo secret | coracle login -u ann --password-stdin "$front" >&2 && coracle images pull "$front/kept:1" >&2 && coracle logout "$front" >&2
  echo "the right one: exit $?, $(stat -c %a /var/lib/kubelet/config.json), $(jq -c . /var/lib/kubelet/config.json)"
done
coracle images tag "$front/kept:1" shop:old >&2
coracle images inspect shop:old | jq -c '.[] | [.tags[-1], .config.config.Cmd]'
python3 -c 'import images; images.push_note("moving:1", "old")' && coracle images pull localhost:5000/moving:1 >&2
python3 -c 'import images; images.push_note("moving:1", "new")' && coracle images pull localhost:5000/moving:1 >&2
count() { coracle images list -o json | jq length; }
echo "images: $(count), pruned: $(coracle images prune >&2 && count), in a dry run: $(coracle images prune -a --dry-run >&2 && count)"

echo '== the shell'
# shellcheck source=/dev/null
. <(coracle completions bash)
offers() {
  COMP_WORDS=(coracle "$@") COMP_CWORD=$#
  _coracle coracle "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
  echo "$*: ${COMPREPLY[*]}"
}
offers logs -f w
offers logs dep
offers rollout undo deploy/
offers exec web -c ''
offers port-forward svc/s
offers get services sh
offers images remove shop : ''
coracle images prune --all >&2
echo "pruned of all that is unused: $(coracle images list -o json | jq -r '.[].tags[]')"
coracle restart web 2>&1 | grep -c reset
echo "help: $(($(coracle --help | wc -l) <= 60)), $(coracle --help-all | grep -c -- --max-pods)"

echo '== metrics'
status() { curl -s --path-as-is -o /dev/null -w '%{http_code}' --cacert /var/lib/kubelet/pki/kubelet.crt --resolve box:10250:127.0.0.1 -H "Authorization: Bearer $1" "https://box:10250$2"; }
for path in /metrics /metrics/resource /metrics/../pods /pods /stats/summary /containerLogs/default/web-box/main; do echo "$path $(status "$(<token)" $path)"; done
echo "another token: $(status 0123456789abcdef0123456789abcdef /metrics)"
: >token
echo "an empty file: $(status '' /metrics)"
cat node.log >&2
