# Keeps a DaemonSet off the nodes that run coracle's built-in network. It replaces the DaemonSet's own node affinity,
# so it repeats flannel's rule for Linux.
spec:
  template:
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - {key: kubernetes.io/os, operator: In, values: [linux]}
              - {key: coracle.io/network, operator: NotIn, values: [builtin]}
