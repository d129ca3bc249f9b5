# Runs `kubeadm init` on this machine, and puts its join line in $SHARED/join. $CLUSTER_FIELDS adds to its configuration.
python3 "$HERE/push_images.py"
mkdir -p /run/patches
# Debian's etcd is older than /livez and /readyz.
cat >/run/patches/etcd.yaml <<'YAML'
spec:
  containers:
  - name: etcd
    livenessProbe: {httpGet: {path: /health}}
    readinessProbe: {httpGet: {path: /health}}
    startupProbe: {httpGet: {path: /health}}
YAML
cat >/run/cluster.yaml <<YAML
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
nodeRegistration: {criSocket: "$SOCKET", ignorePreflightErrors: [$IGNORED]}
patches: {directory: /run/patches}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.34.3
imageRepository: localhost:5000
networking: {podSubnet: 10.244.0.0/16}
etcd: {local: {imageTag: 3.4.23}}
dns: {imageTag: v1.8.4}
${CLUSTER_FIELDS-}
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
failSwapOn: false
evictionHard: {memory.available: 100Mi}
imageGCHighThresholdPercent: 100
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: nftables
# Zero leaves the machine-wide connection tracking settings alone.
conntrack: {maxPerCore: 0, min: 0, tcpCloseWaitTimeout: 0s, tcpEstablishedTimeout: 0s}
YAML

# As after installing the package: the node runs, and waits for its configuration.
systemctl start kubelet
logged kubeadm init --config /run/cluster.yaml
say "kubeadm init is done"
grep -q kubelet-client-current.pem /etc/kubernetes/kubelet.conf || fail "kubeadm did not find the rotating certificate"
kubeadm token create --print-join-command >"$SHARED/join.new"
mv "$SHARED"/join{.new,}

# This CoreDNS is older than the cache's "disable" option.
kubectl -n kube-system get configmap coredns -o yaml | sed '/^ *disable /d' | logged kubectl replace -f -
logged kubectl -n kube-system delete pods -l k8s-app=kube-dns --wait=false
# No pod is accepted until the controllers have made this.
eventually kubectl get serviceaccount default
