# With evictStaticPods, a full disk evicts the pod of a manifest, which starts afresh when room returns. A critical pod stays.
# beyond-upstream: it never evicts a static pod
# alone: --bare
# shellcheck source=/dev/null
. "$LAB_HOME/cases/standalone/standalone.bash"
import_image
mkdir -p pods /etc/coracle /var/lib/kubelet
mount -t tmpfs -o size=100m small /var/lib/kubelet
echo 'evictStaticPods: true' >/etc/coracle/config.yaml
cat >node.yaml <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
staticPodPath: $PWD/pods
failSwapOn: false
authentication: {webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
readOnlyPort: 10255
evictionHard: {nodefs.available: 30%}
evictionPressureTransitionPeriod: 1s
YAML
pod() { manifest "$1" "$2" "echo start >>/work/$1; $IDLE" '' "${3-}" >"pods/$1.yaml"; }
pod plain Always
pod once Never
pod vital Always 'priorityClassName: system-node-critical'
"$LAB_NODE" --config=node.yaml --hostname-override=box >&2 &
states() { curl -sf http://127.0.0.1:10255/pods | jq -r '[.items[] | "\(.metadata.name) \(.status.reason // .status.phase)"] | sort | join(", ")'; }
reach() {
  are() { [[ $(states) == "$1" ]]; }
  eventually 60 are "$2"
  echo "$1: $(states)"
}
reach "at first" "once-box Running, plain-box Running, vital-box Running"
head -c 80000000 /dev/zero >/var/lib/kubelet/ballast
reach "on a full disk" "once-box Evicted, plain-box Evicted, vital-box Running"
rm /var/lib/kubelet/ballast
reach "with room again" "once-box Evicted, plain-box Running, vital-box Running"
eventually 30 sh -c 'sed -n 2p plain | grep -q start'
grep -c start once plain vital
