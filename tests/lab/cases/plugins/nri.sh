# The kubelet leaves an NRI plugin's limits in place, and tells the plugin of a resize.
# beyond-upstream: the lab's containerd has no NRI
# alone:
# since: 1.33, for the resize subresource
# shellcheck source=/dev/null
. "$LAB_HOME/cases/plugins/drivers.bash"
echo '{"adjust": {"linux": {"resources": {"memory": {"limit": {"value": 100663296}}}}}}' >answer.CreateContainer
driver nri 10 policy
eventually 60 called Synchronize
apply <<'YAML'
apiVersion: v1
kind: Pod
metadata: {name: tuned}
spec: {containers: [{name: main, image: "@IMAGE@", command: [sh, -c, "@IDLE@"], resources: {limits: {memory: 64Mi}, requests: {memory: 32Mi}}}]}
YAML
limit() { k exec tuned -- sh -c 'cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes 2>/dev/null; true'; }
ready tuned
echo "the plugin's limit: $(($(limit) >> 20)) MiB"

rm calls
lab node kill
lab node start >&2
driver nri 10 policy
eventually 60 called Synchronize
eventually 60 limit
echo "after a restart: $(($(limit) >> 20)) MiB"

id=$(field tuned '.status.containerStatuses[0].containerID | ltrimstr("coracle://")')
jq -n --arg id "$id" '{update: [{container_id: $id, linux: {resources: {memory: {limit: {value: 83886080}}, rdt_class: {value: "Burstable"}}}}]}' >draft
mv draft update
eventually 60 called UpdateContainers
echo "an update that names a class: $(($(limit) >> 20)) MiB"

k patch pod tuned --subresource resize -p '{"spec": {"containers": [{"name": "main", "resources": {"limits": {"memory": "128Mi"}}}]}}' >&2
is_told() { [[ $(last UpdatePodSandbox '.linux_resources.memory.limit.value') == $((128 << 20)) ]]; }
eventually 60 is_told
echo "after a resize: $(($(limit) >> 20)) MiB"
