# With no configuration, pods find Services by name and all else through the host's resolvers, also while the daemon is dead.
# beyond-upstream: a kubelet alone has no name server
# alone: --bare
# shellcheck source=/dev/null
. "$LAB_HOME/cases/standalone/standalone.bash"
import_image
dns() { python3 "$LAB_HOME/cases/standalone/dns.py" "$@"; }
start() {
  "$LAB_NODE" --pod-manifest-path="$PWD/pods" --fail-swap-on=false --hostname-override=box --resolv-conf=resolv.conf "$@" >>node.log 2>&1 &
  node=$!
}
kill_node() { kill -KILL $node; wait $node 2>/dev/null; }
resolver_of() { eventually 60 coracle exec "$1" true; echo "$1: $(coracle exec "$1" cat /etc/resolv.conf | sort | paste -sd,)"; }
finds() { [[ $(in_pod ask "$1" A) == *"$2"* ]]; }

# As dnsmasq does, the first takes port 53 of every address.
dns serve 0.0.0.0 192.0.2.1
dns serve 127.0.0.54 192.0.2.2
printf 'nameserver 127.0.0.53\nsearch site.test\n' >resolv.conf
mkdir pods
{
  manifest client Always "$IDLE"
  manifest db Always "echo data >/tmp/index.html; httpd -h /tmp; $IDLE" '' $'hostname: first\n  subdomain: db' | sed 's/{name: db}/{name: db, labels: {app: db}}/'
  manifest plain Always "$IDLE" '' 'dnsPolicy: Default'
  manifest host Always "$IDLE" '' 'hostNetwork: true'
  manifest both Always "$IDLE" '' $'hostNetwork: true\n  dnsPolicy: ClusterFirstWithHostNet'
  cat <<YAML
---
{apiVersion: v1, kind: Service, metadata: {name: db}, spec: {clusterIP: None, selector: {app: db}, ports: [{name: web, port: 80}]}}
---
{apiVersion: v1, kind: Service, metadata: {name: away}, spec: {type: ExternalName, externalName: far.example.test}}
---
{apiVersion: v1, kind: Service, metadata: {name: front, namespace: shop}, spec: {selector: {app: set}, ports: [{name: http, port: 8080, targetPort: 80}]}}
---
{apiVersion: v1, kind: Service, metadata: {name: set, namespace: shop}, spec: {clusterIP: None, selector: {app: set}}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: set, namespace: shop}
spec:
  serviceName: set
  replicas: 2
  selector: {matchLabels: {app: set}}
  template:
    metadata: {labels: {app: set}}
    spec: {containers: [{name: main, image: "$IMAGE", command: [sh, -c, "hostname -f >/tmp/index.html; httpd -h /tmp; $IDLE"]}]}
YAML
} >pods/all.yaml
start
for pod in client plain host both; do resolver_of $pod; done
coracle exec client -- sleep 600.5 2>/dev/null &
eventually 10 pgrep -fx 'sleep 600.5'
exec 9<"/proc/$(pgrep -fx 'sleep 600.5')/ns/net"
# In the client's network, with no need of the daemon.
in_pod() { nsenter --net=/dev/fd/9 python3 "$LAB_HOME/cases/standalone/dns.py" "$@"; }

eventually 60 coracle exec client -- wget -qO- http://first.db/
db=$(coracle pods -o json | jq -r '.items[] | select(.metadata.name == "db-box").status.podIP')
echo "by the C library: $(coracle exec client -- wget -qO- http://db/), and on the host's network: $(coracle exec both -- wget -qO- http://db.default/)"
{
  in_pod ask db.default.svc.cluster.local A
  in_pod ask db.default.svc.cluster.local AAAA
  in_pod ask _web._tcp.db.default.svc.cluster.local SRV tcp
  in_pod ask "$(tr . '\n' <<<"$db" | tac | paste -sd.).in-addr.arpa" PTR
  in_pod ask away.default.svc.cluster.local A
  in_pod ask 10-1-2-3.default.pod.cluster.local A
  in_pod ask none.default.svc.cluster.local A
} | sed "s/$db/DB/"
coracle rollout status -n shop sts/set >&2
echo "a StatefulSet's pods: $(coracle exec client -- wget -qO- http://set-0.set.shop/ http://set-1.set.shop.svc/ | xargs)"
echo "through their Service: $(coracle exec set-0 -- wget -qO- http://front:8080/ | cut -d. -f2-), $(in_pod ask _http._tcp.front.shop.svc.cluster.local SRV)"
# shellcheck disable=SC2016
echo "by its variable: $(coracle exec set-1 -- sh -c 'wget -qO- "http://$FRONT_SERVICE_HOST:$FRONT_SERVICE_PORT_HTTP/"' | cut -d. -f2-)"
echo "another name: $(in_pod ask example.test A), over TCP: $(in_pod ask example.test A tcp)"
echo 'nameserver 192.0.2.53' >resolv.conf
echo "no resolver in reach: $(in_pod ask example.test A patiently), and for a Service with a search domain: $(in_pod ask db.default.svc.cluster.local.site.test A)"
echo 'nameserver 127.0.0.53' >resolv.conf

ip netns add lan
ip link add lan0 type veth peer eth0 netns lan
ip address add 198.51.100.1/24 dev lan0 && ip link set lan0 up
ip -n lan address add 198.51.100.2/24 dev eth0 && ip -n lan link set eth0 up && ip -n lan route add default via 198.51.100.1
echo "a neighbour that routes through the box: $(ip netns exec lan python3 "$LAB_HOME/cases/standalone/dns.py" ask example.test A)"

server=$(pidof coracle-names)
kill_node
echo 'nameserver 127.0.0.54' >resolv.conf
echo "the daemon dead, and the resolver changed: $(in_pod ask first.db.default.svc.cluster.local A | sed "s/$db/DB/"), $(in_pod ask example.test A)"
start
eventually 30 coracle exec client true
echo "the next daemon keeps the server: $([[ $(pidof coracle-names) == "$server" ]] && echo yes)"
kill -KILL "$server"
echo "asked while the server is killed: $(in_pod ask example.test A patiently)"
kill_node
start --cluster-domain=Shop.test
eventually 30 finds db.default.svc.shop.test "$db"
echo "another domain, for the same pod: found"
kill_node
manifest own Always "$IDLE" >pods/own.yaml
start --cluster-dns=192.0.2.53
resolver_of own
kill_node
exec 9<&-
coracle reset --yes --grace 1 >&2
echo "after a reset: [$(pidof coracle-names)$(ip -o link | grep -o coracle-dns)]"
cat node.log >&2
