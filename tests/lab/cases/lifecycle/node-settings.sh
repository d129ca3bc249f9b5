# On a dual-stack node pods get both addresses, and the back-off has the configured ceiling.
# alone: --no-start --config '{"featureGates": {"KubeletCrashLoopBackOffMax": true}, "crashLoopBackOff": {"maxContainerRestartPeriod": "2s"}}'
jq '.plugins[0].ipam.ranges |= [[{subnet: "fd00:244::/64"}]] + .' /etc/cni/net.d/10-lab.conflist >conflist
cp conflist /etc/cni/net.d/10-lab.conflist
lab node start
apply <<'YAML'
apiVersion: v1
kind: Pod
metadata: {name: dual}
spec:
  containers: [{name: main, image: "@IMAGE@", command: [sh, -c, "@IDLE@"], env: [{name: IPS, valueFrom: {fieldRef: {fieldPath: status.podIPs}}}]}]
---
apiVersion: v1
kind: Pod
metadata: {name: crasher}
spec: {containers: [{name: main, image: "@IMAGE@", command: ["false"]}]}
YAML
families() { sed -E 's/10\.244[0-9.]*/v4/g; s/fd00:244[0-9a-f:]*/v6/g'; }
ready dual
echo "status: $(field dual '.status | [.podIP, .podIPs[].ip] | join(" ")' | families)"
echo "environment: $(k exec dual -- env | sed -n 's,^IPS=,,p' | families)"
echo "hosts: $(k exec dual -- grep dual /etc/hosts | families | xargs)"
# With the usual back-off, the fifth restart would come after 150 seconds.
await crasher '.status.containerStatuses[0].restartCount >= 5' 60
echo "five restarts within a minute"
