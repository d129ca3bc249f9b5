# An edit never costs a working pod: labels change in place, images come first, and a stored image serves with no registry.
# beyond-upstream: it replaces a static pod at every edit, before any pull, and tries a refused one only once
# alone: --bare
# timeout: 240
# shellcheck source=/dev/null
. "$LAB_HOME/cases/standalone/standalone.bash"
# shellcheck source=/dev/null
. "$LAB_HOME/cases/faults/reboot.bash"
start_registry
push() { python3 -c 'import images, sys; images.push_note(*sys.argv[1:])' "$@"; }
start() {
  "$LAB_NODE" --pod-manifest-path="$PWD/pods" --fail-swap-on=false --hostname-override=box --image-gc-high-threshold=100 >>node.log 2>&1 &
  node=$!
  eventually 30 coracle pods
}
kill_node() { kill -KILL $node; wait $node 2>/dev/null; }
of() { coracle pods -o json | jq -r --arg name "$1-box" ".items[] | select(.metadata.name == \$name) | $2"; }
is() { [[ $(of "$1" "$2") == "$3" ]]; }
ran() { [[ $(xargs <"$1") == "$2" ]]; }
# pod NAME IMAGE LABEL [CONTAINER-FIELDS] [POD-FIELDS]: notes each start in the file NAME.
pod() { IMAGE=$2 manifest "$1" Always "cat /note >>/work/$1; $IDLE" "${4:-}" "${5:-}" | sed "s/{name: $1}/{name: $1, labels: {tier: $3}}/" >"pods/$1.yaml"; }
port='ports: [{containerPort: 80, hostPort: 8080}]'
web() { pod web "localhost:5000/web:$1" "$2" "$port"; }
is_held() { coracle describe web | grep -q 'held back'; }

mkdir pods
push web:1 one
web 1 a
start
eventually 60 ran web one
began=$(of web .status.startTime)
web 1 b
eventually 30 is web .metadata.labels.tier b
sleep 3
kill_node
web 1 c
start
eventually 30 is web '.metadata.labels.tier + .status.phase' cRunning
drift=$(($(date -d "$(of web .status.startTime)" +%s) - $(date -d "$began" +%s)))
echo "labels changed, with and without a daemon: $(xargs <web); its age holds: $((drift * drift <= 1))"

pod second localhost:5000/web:1 a "$port"
eventually 30 is second .status.phase Failed
of second .status.message

web 2 c
eventually 30 is_held
echo "a tag that does not exist: $(xargs <web), $(of web .status.phase), $(coracle events --for pod/web --types warning --no-headers | grep -c FailedUpdate | sed 's/^[1-9].*/reported/')"
rm pods/second.yaml
kill_node
power_cut
start
eventually 60 ran web 'one one'
eventually 30 is_held
echo "and after a power cut: $(xargs <web)"
pod second localhost:5000/web:1 a "$port"
push web:2 two
eventually 90 ran web 'one one two'
echo "once it exists: $(xargs <web); still reported: $(is_held && echo yes || echo no); the other pod: $(of second .status.reason)"
rm pods/web.yaml
eventually 30 ran second one
echo "its port free: $(xargs <second)"

push open:latest open
push kept:latest private
front=$(python3 -m front --auth basic --login ann:secret)
jq -n --arg front "$front" '{apiVersion: "v1", kind: "Secret", metadata: {name: "login"}, type: "kubernetes.io/dockerconfigjson",
  stringData: {".dockerconfigjson": ({auths: {($front): {username: "ann", password: "secret"}}} | tojson)}}' >pods/login.json
pod open localhost:5000/open a
pod owner "$front/kept" a '' 'imagePullSecrets: [{name: login}]'
eventually 60 ran open open
eventually 60 ran owner private
lab registry kill
kill_node
power_cut
pod stranger "$front/kept" a
start
eventually 60 ran open 'open open'
eventually 60 ran owner 'private private'
eventually 60 is stranger '.status.containerStatuses[0].state.waiting.reason | test("Pull")' true
echo "a boot with no registry: $(xargs <open), $(xargs <owner); with no login: $(cat stranger 2>/dev/null || echo 'does not run')"
cat node.log >&2
