# A pod's status follows the health of its devices, and a DRA driver can provide an extended resource.
# beyond-upstream: 1.34 shows no health for a claim that is not made from a template
# alone: --gates ResourceHealthStatus,DRAExtendedResource
# since: 1.34, for resource.k8s.io/v1
# shellcheck source=/dev/null
. "$LAB_HOME/cases/plugins/drivers.bash"
# put FILE LINE...: the drivers never see half a file.
put() { printf '%s\n' "${@:2}" >next && mv next "$1"; }
put health 'a Healthy'
put cards 'card-left 1' 'card-right 1'
touch firmware
driver device_plugin
driver dra
eventually 60 node_holds '.status.allocatable["lab.test/widget"] == "1"'
eventually 60 called NotifyRegistrationStatus
# pod NAME RESOURCES [SPEC-FIELDS]
pod() { apply <<<"{apiVersion: v1, kind: Pod, metadata: {name: $1}, spec: {containers: [{name: main, image: '@IMAGE@', command: [sh, -c, \"@IDLE@\"], resources: {$2}}], ${3:-}}}"; }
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
metadata: {name: one}
spec: {devices: {requests: [{name: left, exactly: {deviceClassName: card}}]}}
YAML
pod widget 'limits: {lab.test/widget: 1}'
pod card 'claims: [{name: mine, request: left}]' 'resourceClaims: [{name: mine, resourceClaimName: one}]'
# shows POD HEALTH
shows() {
  local all='.status.containerStatuses[0].allocatedResourcesStatus'
  await "$1" "${all}[0].resources[0].health == \"$2\""
  echo "$1: $(field "$1" "${all}[] | [.name, (.resources[0] | .resourceID, .health)]")"
}
ready widget
ready card
shows widget Healthy
shows card Healthy
put health 'a Unhealthy'
put cards 'card-left 2 too hot' 'card-right 1'
shows widget Unhealthy
shows card Unhealthy

kubectl patch deviceclass card -p '{"spec": {"extendedResourceName": "lab.test/card"}}' >&2
pod extended 'limits: {lab.test/card: 1}'
ready extended
claim=$(field extended .status.extendedResourceClaimStatus.resourceClaimName)
echo "prepared for the extended resource: $(last NodePrepareResources ".claims[0].name == \"$claim\"")"
echo "pod-resources: $(pod_resources Get extended "$NS" | jq -c ".pod.containers[0].claims | map(.name == \"$claim\")")"
k delete pod extended >&2
eventually 60 called NodeUnprepareResources
echo "unprepared: $(last NodeUnprepareResources ".claims[0].name == \"$claim\"")"
