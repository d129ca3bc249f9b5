# A policy holds from a pod's first process, and against a forged address or a link-local one.
# beyond-upstream: the kubelet and kube-proxy enforce no NetworkPolicy
# alone: --services
# timeout: 300
# shellcheck source=/dev/null
. "$LAB_HOME/cases/services/net.bash"
outside
for pod in db friend stranger; do server $pod "app: $pod"; done
policy caged 'podSelector: {matchLabels: {app: caged}}, policyTypes: [Egress]'
for pod in db friend stranger; do ready $pod; done
db=$(address db) friend=$(address friend)
for n in 1 2 3 4 5; do
  apply <<<"{apiVersion: v1, kind: Pod, metadata: {name: caged-$n, labels: {app: caged}}, spec: {restartPolicy: Never,
    containers: [{name: main, image: '@IMAGE@', command: [wget, -qO-, 'http://$db:8080/']}]}}"
done
for n in 1 2 3 4 5; do finished caged-$n; done
echo "a first process: $(for n in 1 2 3 4 5; do k logs caged-$n; done | sed 's/.*: //' | sort | uniq -c | xargs)"

at db nc -6klu 9000 >heard-6 &
at db nc -4klu 9000 >heard-4 &
has_link_local() { at "$1" ip -6 address show dev eth0 scope link -tentative | grep -o 'fe80::[0-9a-f:]*'; }
for pod in db stranger; do eventually 20 has_link_local $pod; done
link_local=$(has_link_local db)
at stranger ip address add "$friend/32" dev lo
tell() { at "$1" nc -u -w 1 "${@:3}" 9000 <<<"$2"; }
try_all() {
  : >heard-4
  : >heard-6
  tell friend friend "$db"
  tell stranger stranger "$db"
  tell stranger forged -s "$friend" "$db"
  tell stranger link-local "$link_local%eth0"
  echo "$1: $(cat heard-4 heard-6 | tr -d '\0' | xargs)"
}
k delete networkpolicy caged >&2
eventually 30 lacks_table coracle-policy
try_all 'with no policy, db hears'
policy friends 'podSelector: {matchLabels: {app: db}}, ingress: [{from: [{podSelector: {matchLabels: {app: friend}}}]},
  {from: [{ipBlock: {cidr: 192.0.2.0/24, except: [192.0.2.128/25]}}], ports: [{port: 8081, endPort: 8089}]}]'
eventually 30 answers stranger "$db:8080" refused
try_all 'with one'
# As after a forged ARP answer, the friend takes the stranger's link for the database's.
at stranger ip address delete "$friend/32" dev lo
at stranger ip address add "$db/32" dev lo
at friend ip neighbour replace "$db" dev eth0 lladdr "$(at stranger ip -j link show eth0 | jq -r '.[0].address')"
at stranger nc -4klu 9000 >stolen &
sleep 1
tell friend secret "$db"
echo "drawn to the stranger: $(wc -l <stolen)"
at stranger ip address delete "$db/32" dev lo
ip neighbour flush dev coracle0
echo "from the block, in the range of ports: $(ask outside "$db:8081" | cut -d' ' -f1)"
echo "below the range: $(ask outside "$db:8080")"
ip -n outside address add 192.0.2.200/24 dev eth0
ip -n outside route replace default via 192.0.2.1 src 192.0.2.200
echo "from the exception: $(ask outside "$db:8081")"
service db 10.96.0.80 'selector: {app: db}'
echo "db through its own Service: $(becomes db 10.96.0.80:80 db)"
echo "the stranger through it: $(ask stranger 10.96.0.80:80)"

# It ignores SIGTERM, and so outlives its object.
server suspect 'app: free' :
ready suspect
suspect=$(address suspect)
eventually 30 answers stranger "$suspect:8080" suspect
k label pod suspect app=db --overwrite >&2
eventually 30 answers stranger "$suspect:8080" refused
k delete pod suspect --force --grace-period=0 >&2
echo "answers of a relabelled pod after its forced deletion: $(for _ in {1..5}; do ask stranger "$suspect:8080"; sleep 0.1; done | grep -c suspect)"
