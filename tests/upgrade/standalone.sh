# A standalone node's pod keeps its log, its host port and its image through an upgrade, and a new pod gets another address.
# beyond-upstream: it upgrades coracle
# alone: --bare
# shellcheck source=/dev/null
. "$LAB_HOME/cases/standalone/standalone.bash"
# shellcheck source=/dev/null
. "$LAB_HOME/../upgrade/upgrade.bash"
import_image
mkdir pods
echo hello >index.html
manifest web Always "echo run >>/work/runs; httpd -h /work; $COUNT" 'ports: [{containerPort: 80, hostPort: 8080}]' \
  'terminationGracePeriodSeconds: 1' >pods/web.yaml
start() {
  "$LAB_NODE" --pod-manifest-path="$PWD/pods" >>/var/log/lab/node.log 2>&1 &
  node=$!
}
page() { curl -sfm 5 http://10.77.0.1:8080/; }
start
eventually 60 page
kill "$node"
wait "$node"
replace_binary
start
eventually 30 keeper_is_upgraded
manifest second Always "touch /work/second; $IDLE" >pods/second.yaml
eventually 60 test -e second
addresses() { coracle pods -o json | jq -e '[.items[].status.podIP | values] | unique | length == 2'; }
eventually 30 addresses
echo "the host port: $(page); runs: $(wc -l <runs); the log is $(coracle logs web | counted)"
rm pods/*
gone() { [[ -z $(ls /var/lib/kubelet/pods) ]]; }
eventually 60 gone
echo "the host port of a deleted pod: $(page || echo closed)"
