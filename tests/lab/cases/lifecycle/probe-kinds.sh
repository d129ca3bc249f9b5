# HTTPS and gRPC probes, the initial delay, a redirect to another host, and a probe's own grace period.
cat >servers.py <<'PY'
import ssl, threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
import grpc
class Page(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response({"/well": 200, "/away": 302}.get(self.path, 500))
        self.send_header("Location", "http://elsewhere.invalid/")
        self.end_headers()
https, tls = HTTPServer(("10.77.0.1", 28443), Page), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("cert", "key")
https.socket = tls.wrap_socket(https.socket, server_side=True)
threading.Thread(target=https.serve_forever, daemon=True).start()
def check(request, _):
    return b"\x08\x01" if request[2:] == b"shop" and Path("serving").exists() else b"\x08\x02"
server = grpc.server(ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler(
    "grpc.health.v1.Health", {"Check": grpc.unary_unary_rpc_method_handler(check)})])
server.add_insecure_port("10.77.0.1:28444")
server.start()
server.wait_for_termination()
PY
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=nobody -keyout key -out cert 2>/dev/null
/usr/bin/python3 servers.py >&2 2>/dev/null &
servers=$!
container() { echo "{name: $1, image: '@IMAGE@', command: [sh, -c, \"@IDLE@\"], readinessProbe: {$2, periodSeconds: 1, timeoutSeconds: 20}}"; }
get() { echo "httpGet: {scheme: HTTPS, port: 28443, path: $1}"; }
apply <<YAML
apiVersion: v1
kind: Pod
metadata: {name: probed}
spec:
  hostNetwork: true
  containers: [$(container away "$(get /away)"), $(container grpc 'grpc: {port: 28444, service: shop}'),
    $(container sick "$(get /sick)"), $(container well "$(get /well)")]
---
apiVersion: v1
kind: Pod
metadata: {name: delayed}
spec: {containers: [$(container main 'exec: {command: ["true"]}, initialDelaySeconds: 6')]}
---
apiVersion: v1
kind: Pod
metadata: {name: hurried}
spec:
  terminationGracePeriodSeconds: 3600
  containers: [{name: main, image: "@IMAGE@", command: [sleep, "86400"],
    livenessProbe: {exec: {command: ["false"]}, periodSeconds: 1, failureThreshold: 1, terminationGracePeriodSeconds: 2}}]
YAML
ready_ones() { field probed '[.status.containerStatuses[]? | select(.ready).name] | join(" ")'; }
are() { [[ $(ready_ones) == "$1" ]]; }
warned() { k get events --field-selector "involvedObject.name=probed,reason=$1" -o json | jq -e "any(.items[]; .involvedObject.fieldPath == \"spec.containers{$2}\")"; }
eventually 60 are "away well"
eventually 30 warned Unhealthy grpc
eventually 30 warned ProbeWarning away
echo "gRPC not serving, ready: $(ready_ones)"
touch serving
eventually 60 are "away grpc well"
echo "gRPC serving, ready: $(ready_ones)"
kill "$servers"
ready delayed
echo "not ready before its initial delay: $(field delayed '.status | (.conditions[] | select(.type == "Ready").lastTransitionTime | fromdate)
  - (.containerStatuses[0].state.running.startedAt | fromdate) >= 6')"
await hurried '.status.containerStatuses[0].lastState.terminated != null'
echo "killed within the probe's grace period: $(field hurried '"exit=\(.status.containerStatuses[0].lastState.terminated.exitCode)"')"
