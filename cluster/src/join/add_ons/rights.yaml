# Lets `coracle join` see which network add-ons the cluster would put on a new node, so that it never works beside one.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: coracle:add-on-reader
rules:
- apiGroups: [apps]
  resources: [daemonsets]
  verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: coracle:add-on-reader
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "coracle:add-on-reader"}
subjects:
- {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
