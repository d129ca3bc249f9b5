# Services work beside CNI plugins with the node's own login, once it has the rights, and give way to kube-proxy.
# beyond-upstream: the kubelet has no Services of its own
# alone: --no-start
# timeout: 300
# shellcheck source=/dev/null
. "$LAB_HOME/cases/services/net.bash"
mkdir -p /etc/coracle
echo 'network: {services: true, policy: true}' >/etc/coracle/config.yaml
sysctl -qw net.bridge.bridge-nf-call-iptables=0
lab node start
for pod in a client; do server $pod "app: $pod"; done
service web 10.96.7.7 'selector: {app: a}'
names_rights() { k get events -o json | jq -e 'any(.items[].message; contains("--print-manifest"))'; }
eventually 60 names_rights
echo "without the rights, a pod is $(field a .status.phase), and its event names the manifest"
"$LAB_NODE" join --print-manifest | kubectl apply -f - >&2
for pod in a client; do ready $pod; done
echo "from a pod: $(becomes client 10.96.7.7:80 a)"
echo "it sees the caller: $(answers client 10.96.7.7:80 "a $(address client)" && echo yes)"
echo "from its own pod: $(becomes a 10.96.7.7:80 a)"
policy deny 'podSelector: {matchLabels: {app: a}}'
echo "under a policy: $(becomes client 10.96.7.7:80 refused)"
k delete networkpolicy deny >&2

proxy=(kube-proxy --kubeconfig="$KUBECONFIG" --hostname-override=lab-node --oom-score-adj=0 --conntrack-max-per-core=0
  --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0)
for mode in nftables iptables; do
  "${proxy[@]}" --proxy-mode=$mode >&2 &
  eventually 30 lacks_table coracle-services
  echo "beside kube-proxy in $mode mode: no table of ours, and $(becomes client 10.96.7.7:80 a) answers"
  kill $!
  wait $!
  "${proxy[@]}" --cleanup >&2
  eventually 30 has_table coracle-services
  echo "after it has gone: $(becomes client 10.96.7.7:80 a)"
done
echo "said in the log: $(grep -c 'stands aside' /var/log/lab/node.log) times"
