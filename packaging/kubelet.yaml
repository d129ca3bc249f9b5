# /etc/coracle/kubelet.yaml: a standalone node that runs the manifests of one folder, and opens no port to the network.
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
staticPodPath: /etc/coracle/manifests
address: 127.0.0.1
authentication:
  anonymous: {enabled: false}
  webhook: {enabled: false}
authorization:
  mode: AlwaysAllow
