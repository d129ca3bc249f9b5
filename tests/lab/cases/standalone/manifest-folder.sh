# With no API server a node runs its folder, with the ConfigMaps in it, and a broken manifest costs no pod, even across a restart.
# beyond-upstream: it has no local ConfigMaps, and stops the pod of a broken manifest when it restarts
# alone: --bare
# shellcheck source=/dev/null
. "$LAB_HOME/cases/standalone/standalone.bash"
import_image
start() {
  "$LAB_NODE" --pod-manifest-path="$PWD/later/pods" --fail-swap-on=false >>node.log 2>&1 &
  node=$!
}
stop() { kill -KILL $node; wait $node 2>/dev/null; }
says() { [[ $(xargs <runs) == "$1" ]]; }
settings() { echo "{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {colour: $1}}" >later/pods/settings.yaml; }
web() {
  manifest web Always "trap 'echo stop >>/work/runs; exit 0' TERM; echo $1 >>/work/runs; while :; do cp /in/colour /work/seen; sleep 0.1; done" |
    sed 's|volumes: \[|&{name: in, configMap: {name: settings}}, |; s|volumeMounts: \[|&{name: in, mountPath: /in}, |'
}
# marker NAME: once this pod has run, the node has acted on all that came before.
marker() { manifest "$1" Never "echo >>/work/$1" >"later/pods/$1.yaml"; eventually 30 test -e "$1"; }

start
eventually 30 curl -fs http://127.0.0.1:10248/healthz
mkdir -p later/pods
settings green
web one >later/pods/web.yaml
eventually 15 grep -q green seen
settings blue
eventually 15 grep -q blue seen
echo "a folder made later runs, and follows its ConfigMap: $(xargs <runs)"

# The first half is a valid pod by itself.
{ web half; marker during; echo '  hostname: whole'; } >later/pods/web.yaml
eventually 30 says "one stop half"
marker after
echo "half written, then whole: $(xargs <runs)"

cp later/pods/web.yaml whole.yaml
echo 'spec: [' >later/pods/web.yaml
marker broken
stop
start
marker restarted
echo "broken, and the node restarted: $(xargs <runs); $(grep -c 'web.yaml.*line 1' node.log) faults logged"
cp whole.yaml later/pods/web.yaml
marker mended
echo "mended: $(xargs <runs); finished pods ran $(cat during after broken | wc -l) times"

stop
rm later/pods/web.yaml
start
eventually 30 says "one stop half stop"
echo "removed while the node was down: $(xargs <runs)"
stop

rm later/pods/*
manifest once Never 'echo ran >>/work/once' >later/pods/once.yaml
coracle --pod-manifest-path="$PWD/later/pods" --fail-swap-on=false --runonce
echo "--runonce: exit $?, $(<once)"
manifest failing Never 'exit 3' >later/pods/failing.yaml
coracle --pod-manifest-path="$PWD/later/pods" --fail-swap-on=false --runonce
echo "--runonce with a failing pod: exit $?"
cat node.log >&2
