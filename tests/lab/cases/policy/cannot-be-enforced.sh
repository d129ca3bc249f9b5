# A selected pod does not start on a network whose packets pass the host's rules by, and other pods do.
# beyond-upstream: the kubelet and kube-proxy enforce no NetworkPolicy
# alone: --services --no-start
# shellcheck source=/dev/null
. "$LAB_HOME/cases/services/net.bash"
outside
echo '{"cniVersion": "1.0.0", "name": "direct", "type": "macvlan", "master": "uplink",
  "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}}' >/etc/cni/net.d/10-direct.conf
policy deny 'podSelector: {matchLabels: {app: db}}'
lab node start
for pod in db other; do server $pod "app: $pod"; done
await other '.status.phase == "Running"'
cause() { k get events --field-selector involvedObject.name=db -o json | jq -r '.items[].message' | grep -om1 'NetworkPolicy .*'; }
eventually 30 cause
echo "the selected pod is $(field db .status.phase): $(cause)"
k delete networkpolicy deny >&2
await db '.status.phase == "Running"'
echo "it starts once the policy has gone"
