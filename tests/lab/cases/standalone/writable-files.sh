# The files that the node mounts into a container count against its limit, and nothing written to them stops a start.
# beyond-upstream: upstream counts neither the termination log nor resolv.conf
# alone: --bare
# shellcheck source=/dev/null
. "$LAB_HOME/cases/standalone/standalone.bash"
import_image
mkdir pods
start() {
  "$LAB_NODE" --pod-manifest-path="$PWD/pods" >>/var/log/lab/node.log 2>&1 &
  node=$!
}
for file in /dev/termination-log /etc/hosts /etc/resolv.conf; do
  manifest "${file##*/}" Never "head -c 4000000 /dev/zero >$file; $IDLE" 'resources: {limits: {ephemeral-storage: 1Mi}}'
done >pods/fillers.yaml
echo '{"version": 2}' >newer
manifest forger Always "cat /work/newer >/etc/hosts; touch /work/forged; $IDLE" >pods/forger.yaml
start
evicted() { coracle pods -o json | jq -er '[.items[] | select(.status.reason == "Evicted").metadata.name] | select(length == 3)[]' | grep .; }
eventually 60 evicted
evicted | sed 's/-lab-node/: evicted/'
eventually 30 test -e forged
kill "$node"
wait "$node"
start
eventually 30 coracle exec forger -- true
echo "the node starts again"
