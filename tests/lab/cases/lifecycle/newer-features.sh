# A container's own restart policy and rules, and variables from a file, which are on by default from 1.35.
# alone: --gates ContainerRestartRules,EnvFiles
# since: 1.34, for its gates
# pod NAME POLICY SPEC-FIELDS: each has the volume `work`.
pod() { apply <<<"{apiVersion: v1, kind: Pod, metadata: {name: $1}, spec: {restartPolicy: $2, volumes: [{name: work, emptyDir: {}}], $3}}"; }
# container NAME SCRIPT [FIELDS]
container() { echo "{name: $1, image: '@IMAGE@', command: [sh, -c, '$2'], volumeMounts: [{name: work, mountPath: /work}], ${3:-}}"; }
first_42='test -e /work/ran && exit 3; touch /work/ran; exit 42'
on_42='restartPolicy: Never, restartPolicyRules: [{action: Restart, exitCodes: {operator: In, values: [42]}}]'
pod rule Never "containers: [$(container main "$first_42" "$on_42")]"
pod never Always "containers: [$(container main 'exit 1' 'restartPolicy: Never')]"
pod on-failure Never "containers: [$(container main 'test -e /work/ran || { touch /work/ran; exit 1; }' 'restartPolicy: OnFailure')]"
pod init Always "initContainers: [$(container init "$first_42" "$on_42")], containers: [$(container main true)]"
from_file() { echo "{name: $1, valueFrom: {fileKeyRef: {volumeName: work, path: settings, key: $1, optional: $2}}}"; }
writer=$(container init 'echo COLOUR=green >/work/settings')
pod file Never "initContainers: [$writer], containers: [$(container main 'env | grep -e COLOUR -e SIZE' "env: [$(from_file COLOUR false), $(from_file SIZE true)]")]"
pod no-key Never "initContainers: [$writer], containers: [$(container main true "env: [$(from_file SIZE false)]")]"
for name in rule never on-failure init; do
  finished $name
  echo "$name: $(field $name '.status | [.phase, ((.initContainerStatuses // .containerStatuses)[0] | .restartCount, .state.terminated.exitCode)]')"
done
finished file
echo "file: $(k logs file)"
await no-key '.status.containerStatuses[0].state.waiting.reason | IN("PodInitializing", null) | not'
echo "no-key: $(field no-key '.status.containerStatuses[0].state.waiting.reason')"
