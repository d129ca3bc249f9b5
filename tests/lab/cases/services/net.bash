# Servers, clients and a second host, for the cases about Services and network policies.

# server POD LABELS [ON-SIGTERM] [SPEC-FIELD]: answers HTTP on 8080 (named web) and 8081 with its name and the caller's address.
# It is Ready until /tmp/unready exists.
server() {
  apply <<YAML
apiVersion: v1
kind: Pod
metadata: {name: $1, labels: {$2}}
spec:
  ${4:-}
  containers:
  - name: main
    image: "@IMAGE@"
    ports: [{name: web, containerPort: 8080}]
    readinessProbe: {exec: {command: [test, "!", -e, /tmp/unready]}, periodSeconds: 1, timeoutSeconds: 20, failureThreshold: 1}
    command:
    - sh
    - -c
    - |
      mkdir -p /tmp/cgi-bin
      printf '#!/bin/sh\nprintf "Content-Type: text/plain\\\\r\\\\n\\\\r\\\\n"; echo $1 \$REMOTE_ADDR\n' >/tmp/cgi-bin/index.cgi
      chmod +x /tmp/cgi-bin/index.cgi
      httpd -p 0.0.0.0:8080 -h /tmp; httpd -p 0.0.0.0:8081 -h /tmp
      trap '${3:-exit 0}' TERM; while :; do sleep 86400 & wait; done
    env: [{name: MARK, value: $NS.$1}]
YAML
}

# outside: makes another host, 192.0.2.2, whose way to everything is through the node, 192.0.2.1.
outside() {
  ip netns add outside
  ip link add uplink type veth peer name eth0 netns outside
  ip address add 192.0.2.1/24 dev uplink
  ip link set uplink up
  ip -n outside address add 192.0.2.2/24 dev eth0
  ip -n outside link set eth0 up
  ip -n outside route add default via 192.0.2.1
}

# at PLACE COMMAND...: runs one of the node's programs in the network of a pod, of `outside` or of the `node`.
at() {
  case $1 in
  node) "${@:2}" ;;
  outside) ip netns exec outside "${@:2}" ;;
  *) nsenter --net="$(grep -slzx "MARK=$NS.$1" /proc/[0-9]*/environ | sort -V | head -n 1 | sed 's|environ|ns/net|')" "${@:2}" ;;
  esac
}

# ask PLACE ADDRESS:PORT: prints the server's answer, or `refused`, or `silence`.
ask() {
  at "$1" curl -s --connect-timeout 3 --max-time 30 "http://$2/" ||
    case $? in 7) echo refused ;; 28) echo silence ;; *) echo error ;; esac
}

# who PLACE ADDRESS:PORT: every server that answers one of 25 calls.
who() { for _ in {1..25}; do ask "$@"; done | cut -d' ' -f1 | sort -u | xargs; }
answers() { [[ $(ask "$1" "$2") == $3* ]]; }
answered_by() { [[ $(who "$1" "$2") == "$3" ]]; }
# settles PLACE ADDRESS:PORT SERVERS: prints SERVERS once just these answer, or else who does.
settles() { if (eventually 30 answered_by "$@") >&2; then echo "$3"; else who "$1" "$2"; fi; }
# becomes PLACE ADDRESS:PORT WORD: prints WORD once the answer starts with it, or else the answer.
becomes() { if (eventually 30 answers "$@") >&2; then echo "$3"; else ask "$1" "$2"; fi; }
address() { field "$1" .status.podIP; }

# service NAME ADDRESS [SPEC-FIELDS]: a Service on port 80.
service() { apply <<<"{apiVersion: v1, kind: Service, metadata: {name: $1}, spec: {clusterIP: $2, ports: [{port: 80, targetPort: 8080}], ${3:-}}}"; }
# policy NAME SPEC-FIELDS
policy() { apply <<<"{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: $1}, spec: {$2}}"; }
has_table() { nft list table inet "$1"; }
lacks_table() { ! has_table "$1"; }
