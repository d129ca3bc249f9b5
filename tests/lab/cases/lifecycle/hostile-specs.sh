# Variables that double one another are refused at a limit, and a resolver option cannot add a line to resolv.conf.
# beyond-upstream: upstream has no such limit, and writes the option as it is
# These would come to 32 MiB, which caps the harm if the limit is missing.
doubling=$(for n in {1..24}; do echo "{name: V$n, value: '\$(V$((n - 1)))\$(V$((n - 1)))'},"; done | tr -d '\n')
apply <<YAML
apiVersion: v1
kind: Pod
metadata: {name: doubling}
spec:
  containers: [{name: main, image: "@IMAGE@", command: ["true"], env: [{name: V0, value: x}, $doubling]}]
---
apiVersion: v1
kind: Pod
metadata: {name: resolver}
spec:
  restartPolicy: Never
  dnsPolicy: None
  dnsConfig: {nameservers: [192.0.2.53], options: [{name: edns0}, {name: ndots, value: "1\nnameserver 192.0.2.66"}]}
  containers: [{name: main, image: "@IMAGE@", command: [cat, /etc/resolv.conf]}]
YAML
finished resolver
k logs resolver | sort
await doubling '.status.containerStatuses[0].state.waiting.message != null'
field doubling '.status.containerStatuses[0].state.waiting | "\(.reason): \(.message)"'
