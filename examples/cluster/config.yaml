# /etc/coracle/config.yaml, for a cluster with no network add-on: pods use the built-in bridge, and your network routes
# each node's podCIDR to that node. With an add-on such as Flannel, leave this file out.
network:
  builtin: true
  # The cluster's pod range, as given to kubeadm init.
  noMasquerade: [10.244.0.0/16]
