# Which endpoints get a Service's calls: by affinity, traffic policy, readiness, termination and hints.
# alone: --services
# timeout: 300
# since: 1.34, for hints for nodes
# shellcheck source=/dev/null
. "$LAB_HOME/cases/services/net.bash"
outside
for pod in a b c client; do server $pod "app: $pod"; done
kubectl label node lab-node topology.kubernetes.io/zone=north >&2
for pod in a b c client; do ready $pod; done
here='nodeName: lab-node' away='nodeName: other'
leaving='conditions: {ready: false, serving: true, terminating: true}'
# endpoints SERVICE POD:FIELDS...
endpoints() {
  local list='' one
  for one in "${@:2}"; do list+="{addresses: [$(address "${one%%:*}")], ${one#*:}}, "; done
  apply <<<"{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {name: $1, labels: {kubernetes.io/service-name: $1}},
    addressType: IPv4, ports: [{port: 8080}], endpoints: [$list]}"
}

service plain 10.96.7.1
endpoints plain "a:$leaving" "b:$here" 'c:conditions: {ready: false, serving: false}'
echo "a ready one before a terminating one: $(settles client 10.96.7.1:80 b)"
endpoints plain "a:$leaving" 'c:conditions: {ready: false, serving: false, terminating: true}'
echo "a terminating one that serves, if none is ready: $(settles client 10.96.7.1:80 a)"
echo "a port that the Service lacks: $(ask client 10.96.7.1:81)"
endpoints plain 'a:hints: {forZones: [{name: south}]}' 'b:hints: {forZones: [{name: north}]}'
echo "by the zone's hint: $(settles client 10.96.7.1:80 b)"
endpoints plain 'a:hints: {forZones: [{name: south}]}' 'b:hints: {forZones: [{name: north}]}' "c:$here"
echo "while one has no hint: $(settles client 10.96.7.1:80 'a b c')"
endpoints plain 'a:hints: {forZones: [{name: south}], forNodes: [{name: lab-node}]}' 'b:hints: {forZones: [{name: north}], forNodes: [{name: other}]}'
echo "by the node's hint before the zone's: $(settles client 10.96.7.1:80 a)"

service near 10.96.7.2 'internalTrafficPolicy: Local'
endpoints near "a:$away" "b:$here"
echo "internal policy Local: $(settles client 10.96.7.2:80 b)"
endpoints near "a:$away"
echo "with none on this node: $(becomes client 10.96.7.2:80 silence)"

service edge 10.96.7.3 'externalIPs: [198.51.100.1], externalTrafficPolicy: Local'
endpoints edge "a:$away" "b:$here"
echo "external policy Local, from outside: $(settles outside 198.51.100.1:80 b)"
echo "from a pod: $(who client 198.51.100.1:80)"
echo "from the node: $(who node 198.51.100.1:80)"

service sticky 10.96.7.4 'sessionAffinity: ClientIP'
endpoints sticky "a:$here" "b:$here" "c:$here"
eventually 30 answers client 10.96.7.4:80 '[abc] '
first=$(who client 10.96.7.4:80)
echo "with affinity, servers that one client meets: $(wc -w <<<"$first")"
mapfile -t others < <(printf "%s:$here\n" a b c | grep -v "^$first:")
endpoints sticky "$first:$here" "${others[0]}"
sleep 2
echo "it keeps its server when another leaves: $(answered_by client 10.96.7.4:80 "$first" && echo yes)"
endpoints sticky "${others[@]}"
eventually 30 answers client 10.96.7.4:80 "[!$first] "
echo "servers that it meets after its own has left: $(who client 10.96.7.4:80 | wc -w)"

k label service plain service.kubernetes.io/service-proxy-name=other >&2
echo "a Service of another proxy: $(becomes client 10.96.7.1:80 silence)"
for path in healthz livez; do echo "/$path: $(at outside curl -s -w ' %{http_code}' "http://10.77.0.1:10256/$path" | jq -sc '[.[0].healthy, .[1]]')"; done
curl -s http://127.0.0.1:10249/metrics |
  grep -oE '^kubeproxy_sync_proxy_rules_(duration_seconds_count|(endpoint|service)_changes_total|last_timestamp_seconds)' | sort -u
