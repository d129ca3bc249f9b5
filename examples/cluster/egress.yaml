# For kube-apiserver's --egress-selector-config-file: calls to nodes, pods and Services go through a Konnectivity server.
apiVersion: apiserver.k8s.io/v1beta1
kind: EgressSelectorConfiguration
egressSelections:
- name: cluster
  connection:
    proxyProtocol: HTTPConnect
    transport: {uds: {udsName: /etc/kubernetes/konnectivity/server.sock}}
