# A claim that two pods share is prepared before they start and unprepared after the last, whenever the node is killed.
# alone:
# timeout: 300
# since: 1.34, for resource.k8s.io/v1
# shellcheck source=/dev/null
. "$LAB_HOME/cases/plugins/drivers.bash"
driver dra
eventually 60 called NotifyRegistrationStatus
echo "registration: $(last NotifyRegistrationStatus)"
apply <<'YAML'
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: card}
spec: {}
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata: {name: cards}
spec:
  driver: cards.lab.test
  allNodes: true
  pool: {name: box, generation: 1, resourceSliceCount: 1}
  devices: [{name: card-left}, {name: card-right}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata: {name: pair}
spec:
  devices:
    requests: [{name: left, exactly: {deviceClassName: card}}, {name: right, exactly: {deviceClassName: card}}]
YAML
# start POD REQUEST
start() {
  apply <<YAML
apiVersion: v1
kind: Pod
metadata: {name: $1}
spec:
  resourceClaims: [{name: cards, resourceClaimName: pair}]
  containers: [{name: main, image: "@IMAGE@", command: [sh, -c, "@IDLE@"], resources: {claims: [{name: cards, request: "$2"}]}}]
YAML
}
kill_during NodePrepareResources start one ""
ready one 120
echo "NodePrepareResources: $(last NodePrepareResources '.claims | map(del(.uid))')"
: >calls
start two right
ready two
echo "prepared again for a second pod: $(called NodePrepareResources && echo true || echo false)"
# Upstream lists with each device the CDI names of those before it too.
echo "pod-resources: $(pod_resources Get one "$NS" | jq -cS '.pod.containers[0].claims | map(.devices |= (map(.cdi |= last) | sort_by(.device)))')"
one=$(field one .metadata.uid) two=$(field two .metadata.uid)
k delete pod two --wait=false >&2
eventually 60 gone two "$two"
echo "unprepared while one pod is left: $(called NodeUnprepareResources && echo true || echo false)"
kill_during NodeUnprepareResources k delete pod one --wait=false
eventually 120 called NodeUnprepareResources
eventually 120 gone one "$one"
echo "NodeUnprepareResources: $(last NodeUnprepareResources '.claims | map(del(.uid))')"
echo "CDI specs left: $(find /var/run/cdi -type f | wc -l)"
