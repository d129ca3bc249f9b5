# NetworkPolicies isolate the pods that they select, add up, and apply to the pod behind a Service.
# beyond-upstream: the kubelet and kube-proxy enforce no NetworkPolicy
# alone: --services
# timeout: 300
# shellcheck source=/dev/null
. "$LAB_HOME/cases/services/net.bash"
outside
for pod in db friend stranger; do server $pod "app: $pod"; done
apply <<<'{apiVersion: v1, kind: Service, metadata: {name: db}, spec: {clusterIP: 10.96.7.7, selector: {app: db}, ports: [{port: 80, targetPort: web}]}}'
for pod in db friend stranger; do ready $pod; done
db=$(address db) friend=$(address friend) stranger=$(address stranger)
reaches() { answers "$1" "$2" '[a-z]* [0-9]'; }
barred() { ! reaches "$@"; }
# expect open|closed LABEL PLACE ADDRESS:PORT
expect() {
  (eventually 20 "$([[ $1 == open ]] && echo reaches || echo barred)" "$3" "$4") >&2
  echo "$2: $(reaches "$3" "$4" && echo open || echo closed)"
}
expect open 'no policy, stranger to db' stranger "$db:8080"
policy deny 'podSelector: {matchLabels: {app: db}}, policyTypes: [Ingress]'
expect closed 'denied, friend to db' friend "$db:8080"
expect closed 'denied, another host to db' outside "$db:8080"
expect open 'denied, its own node to db' node "$db:8080"
expect open 'denied, db to friend' db "$friend:8080"
policy friends 'podSelector: {matchLabels: {app: db}}, ingress: [{from: [{podSelector: {matchLabels: {app: friend}}}], ports: [{port: web}]}]'
expect open 'allowed, friend to the named port' friend "$db:8080"
expect open 'allowed, friend through the Service' friend 10.96.7.7:80
expect closed 'allowed, friend to another port' friend "$db:8081"
expect closed 'allowed, stranger through the Service' stranger 10.96.7.7:80
k label pod stranger app=friend --overwrite >&2
expect open 'relabelled, stranger to db' stranger "$db:8080"
policy only-db 'podSelector: {matchLabels: {app: friend}}, policyTypes: [Egress], egress: [{to: [{podSelector: {matchLabels: {app: db}}}]}]'
expect closed 'egress, friend to stranger' friend "$stranger:8080"
expect open 'egress, friend through the Service' friend 10.96.7.7:80
k delete networkpolicies --all >&2
expect open 'all deleted, friend to another port' friend "$db:8081"
