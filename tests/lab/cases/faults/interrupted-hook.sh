# A postStart hook that a stop or a kill of the node interrupts runs once and to its end, and only then has its container started.
# beyond-upstream: a restarted kubelet counts the container as started at once, and never learns that the hook failed
# alone: --bare
# shellcheck source=/dev/null
. "$LAB_HOME/cases/standalone/standalone.bash"
import_image
mkdir pods
hooked() {
  local hook="echo >>/work/$1.begun; until [ -e /work/go ]; do echo waiting; sleep 0.2; done; echo >>/work/$1.ended; exit $2"
  manifest "$1" Never "$IDLE" "lifecycle: {postStart: {exec: {command: [sh, -c, '$hook']}}}" >"pods/$1.yaml"
}
hooked good 0
hooked bad 1
manifest plain Never "$IDLE" >pods/plain.yaml
start() {
  "$LAB_NODE" --pod-manifest-path="$PWD/pods" --fail-swap-on=false --read-only-port=10255 --address=127.0.0.1 >>/var/log/lab/node.log 2>&1 &
  node=$!
}
status() { curl -sf http://127.0.0.1:10255/pods | jq -er ".items[] | select(.metadata.name | startswith(\"$1\")) | .status | $2" | grep .; }
start
eventually 30 test -e good.begun -a -e bad.begun
for signal in TERM KILL; do
  kill -"$signal" "$node"
  wait "$node" 2>/dev/null
  start
  eventually 30 status plain '.containerStatuses[0].started'
  eventually 30 status good '.containerStatuses[0]'
  echo "after SIG$signal: started $(status good '.containerStatuses[0].started')"
done
kill "$node"
wait "$node"
touch go
eventually 30 test -e good.ended -a -e bad.ended
start
eventually 30 status good '.containerStatuses[0].started'
eventually 30 status bad '.containerStatuses[0].state.terminated'
echo "a hook that succeeded meanwhile: begun $(wc -l <good.begun) time, its container has started"
echo "a hook that failed meanwhile: begun $(wc -l <bad.begun) time, its container was stopped"
