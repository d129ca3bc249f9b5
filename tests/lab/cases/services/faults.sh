# Services and policies hold through a dead daemon, a restart, a flushed firewall, a broken object and an offline reboot.
# beyond-upstream: it has no policies, and kube-proxy has no rules after a boot without the API server
# alone: --services --no-start
# timeout: 300
# shellcheck source=/dev/null
. "$LAB_HOME/cases/services/net.bash"
# shellcheck source=/dev/null
. "$LAB_HOME/cases/faults/reboot.bash"
settings=$(jq '.offlineStart = true' /etc/coracle/config.yaml)
echo "$settings" >/etc/coracle/config.yaml
lab node start
for pod in db friend stranger; do server $pod "app: $pod"; done
service db 10.96.7.7 'selector: {app: db}'
policy friends 'podSelector: {matchLabels: {app: db}}, ingress: [{from: [{podSelector: {matchLabels: {app: friend}}}]}]'
for pod in db friend stranger; do ready $pod; done
verdicts() { echo "$1: friend $(becomes friend 10.96.7.7:80 db), stranger $(becomes stranger 10.96.7.7:80 refused)"; }
verdicts 'at first'
"$LAB_NODE" describe db | grep '^Network policies' | tr -s ' '

# One connection is held open, and others are made all the while.
mkfifo request
at friend nc 10.96.7.7 80 <request >held &
held=$!
exec 3>request
(until [[ -e enough ]]; do echo "$(ask friend 10.96.7.7:80 | cut -d' ' -f1) $(ask stranger 10.96.7.7:80)"; done >calls) 3>&- &
calling=$!
lab node kill
verdicts 'with the daemon dead'
"$LAB_NODE" services -n "$NS" | sed "s/$(address db):/DB:/" | tr -s ' '
lab node start 3>&-
eventually 30 curl -sf http://127.0.0.1:10256/healthz
printf 'GET / HTTP/1.0\r\n\r\n' >&3
exec 3>&-
touch enough
wait $held $calling
echo "through a restart: the held connection has $(tail -n 1 held | cut -d' ' -f1), and the others $(sort -u calls)"

nft flush ruleset
verdicts 'after a flush of all rules'

# The API server checks what it is sent, and not what it has stored.
store() {
  jq -c "{key: (\"/registry/$1/$NS/broken\" | @base64), value: (.metadata += {name: \"broken\", namespace: \"$NS\", uid: \"1\"} | tojson | @base64)}" |
    curl -sSf http://127.0.0.1:2379/v3/kv/put -d @- >&2
}
store services/specs <<<'{"apiVersion": "v1", "kind": "Service", "spec": {"clusterIP": "10.96.7.8", "externalIPs": ["none"], "ports": [{"port": 80}]}}'
store networkpolicies <<<'{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
  "spec": {"podSelector": {"matchLabels": {"app": "stranger"}}, "ingress": [{"from": [{"ipBlock": {"cidr": "everyone"}}]}]}}'
echo "a policy that cannot be read: $(becomes friend "$(address stranger):8080" refused)"
eventually 30 grep -q 'Service .*/broken' /var/log/lab/node.log
grep -oE '\w+ \S+/broken cannot be read, and [a-z ]+: spec\.\w+' /var/log/lab/node.log | sort -u
service late 10.96.7.9 'selector: {app: friend}'
echo "a later Service: $(becomes db 10.96.7.9:80 friend)"

for copy in services policies peers; do eventually 30 test -s /var/lib/coracle/offline/network-$copy.json; done
eventually 30 grep -q 10.96.7.9 /var/lib/coracle/offline/network-services.json
lab apiserver kill
verdicts 'with the API server away'
power_cut
nft flush ruleset
ip link delete coracle0
lab node launch
for pod in db friend stranger; do eventually 60 at $pod curl -sf http://127.0.0.1:8080/; done
verdicts 'after an offline reboot'

lab node stop
"$LAB_NODE" reset --yes >&2
echo "after reset: $(nft list tables | grep -c coracle) tables, $(find /var/lib/coracle -name 'network-*' | wc -l) copies"
trap - EXIT
