# A Node that is deleted registers again with another range, and its pods move there.
# beyond-upstream: the kubelet does not register again, and CNI's bridge keeps the old range
# alone: --services
# shellcheck source=/dev/null
. "$LAB_HOME/cases/services/net.bash"
gateways() { ip -4 -j address show coracle0 | jq -r '.[].addr_info[].local' | xargs; }
range() { kubectl get node lab-node -o jsonpath='{.spec.podCIDR}' | sed 's|\.0/.*||'; }
has_moved() { local now; now=$(range) && [[ $now && $now != "$1" && $(address web) == "$now".* && $(gateways) == "$now.1" ]]; }
server web 'app: web'
service web 10.96.0.80 'selector: {app: web}'
ready web
lab node stop >&2
lab node start >&2
sleep 2
echo "restarts while the range stays: $(field web '.status.containerStatuses[0].restartCount')"
old=$(range)
kubectl delete node lab-node >&2
eventually 60 has_moved "$old"
echo "in the new range, its Service leads to: $(becomes node 10.96.0.80:80 web)"
