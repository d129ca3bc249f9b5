# With no cluster and no default route, the host reaches a Service, a policy holds, and none of kube-proxy's ports is open.
# beyond-upstream: it has no Services without a cluster
# alone: --no-start --services
# shellcheck source=/dev/null
. "$LAB_HOME/cases/services/net.bash"
# shellcheck source=/dev/null
. "$LAB_HOME/cases/apps/box.bash"
ip route delete default
apply() { write object.yaml && "$LAB_NODE" apply -n "$NS" -f object.yaml >&2; }
for pod in db friend stranger; do server $pod "app: $pod"; done
service db 10.96.7.7 'selector: {app: db}'
echo "from the host: $(becomes node 10.96.7.7:80 db)"
apply <<<"{apiVersion: v1, kind: Pod, metadata: {name: edge, labels: {app: edge}}, spec: {containers: [{name: main, image: '@IMAGE@',
  ports: [{containerPort: 8080, hostPort: 80}], command: [nc, -ll, -p, '8080', -e, sh, -c, 'netstat -tn | grep ESTAB']}]}}"
service edge 10.96.7.8 'selector: {app: edge}'
friend=$(at friend ip -j -4 address show eth0 | jq -r '.[0].addr_info[0].local')
sees_friend() { at friend nc -w 3 10.96.7.8 80 | grep -qF "$friend:"; }
eventually 30 sees_friend
echo "a pod with a host port sees who calls its Service"
policy friends 'podSelector: {matchLabels: {app: db}}, ingress: [{from: [{podSelector: {matchLabels: {app: friend}}}]}]'
echo "friend $(becomes friend 10.96.7.7:80 db), stranger $(becomes stranger 10.96.7.7:80 refused)"
"$LAB_NODE" describe -n "$NS" db | grep '^Network policies' | tr -s ' '
echo "ports 10249 and 10256: $(ss -Hltn 'sport = 10249 or sport = 10256' | wc -l) open"
"$LAB_NODE" delete -n "$NS" service/db service/edge networkpolicy/friends >&2
eventually 30 lacks_table coracle-services
has_no_route() { [[ -z $(ip route show match 10.96.7.7) ]]; }
eventually 30 has_no_route
echo "with no Service, the range has no route"
