# Resources and addresses reach the environment, any printable prefix will do, and a pod's own /etc/hosts is left alone.
# since: 1.32, for any printable name of a variable
k create configmap settings --from-literal=a.b=dotted >&2
echo "192.0.2.9 own" >hosts
apply <<YAML
apiVersion: v1
kind: Pod
metadata: {name: values, annotations: {note: two words}}
spec:
  restartPolicy: Never
  volumes: [{name: hosts, hostPath: {path: $PWD/hosts}}]
  containers:
  - name: env
    image: @IMAGE@
    command: [env]
    resources: {requests: {cpu: 15m, memory: 20Mi}, limits: {memory: 65Mi}}
    envFrom: [{prefix: "T-1 ", configMapRef: {name: settings}}]
    env:
    - {name: T_CPU, valueFrom: {resourceFieldRef: {resource: requests.cpu}}}
    - {name: T_MILLI, valueFrom: {resourceFieldRef: {resource: requests.cpu, divisor: 1m}}}
    - {name: T_MEMORY, valueFrom: {resourceFieldRef: {resource: limits.memory, divisor: 1Mi}}}
    - {name: T_UNSET_LIMIT, valueFrom: {resourceFieldRef: {resource: limits.cpu}}}
    - {name: T_OTHERS, valueFrom: {resourceFieldRef: {containerName: hosts, resource: requests.memory}}}
    - {name: T_NOTE, valueFrom: {fieldRef: {fieldPath: "metadata.annotations['note']"}}}
    - {name: T_HOST_IPS, valueFrom: {fieldRef: {fieldPath: status.hostIPs}}}
    - {name: T_POD_IPS, valueFrom: {fieldRef: {fieldPath: status.podIPs}}}
  - {name: hosts, image: "@IMAGE@", command: [cat, /etc/hosts], volumeMounts: [{name: hosts, mountPath: /etc/hosts}]}
YAML
finished values
k logs values -c env | grep '^T[-_]' | LC_ALL=C sort | sed "s/=$(field values .status.podIP)$/=<pod IP>/
  s/^\(T_UNSET_LIMIT=\)$(kubectl get node lab-node -o 'jsonpath={.status.allocatable.cpu}')$/\1<allocatable>/"
echo "own hosts file: $(k logs values -c hosts)"
