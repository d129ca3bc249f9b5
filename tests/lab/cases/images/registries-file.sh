# registries.yaml sends pulls through mirrors, with rewrites, logins, a private CA and a client certificate.
# beyond-upstream: containerd is configured in other files
# alone: --bare
mkdir -p /etc/coracle
echo "127.0.0.1 secure.test mutual.test" >>/etc/hosts
lab registry start
python3 -c 'import images; images.push_note("copy/app:1", "mirrored")'
# try LABEL IMAGE [PATTERN]: pulls into an empty store with standard input as registries.yaml.
try() {
  cat >/etc/coracle/registries.yaml
  rm -rf /var/lib/coracle/images
  echo "$1: $("$LAB_NODE" images pull "$2" 2>&1 | tee -a said | grep -oE "${3:-^pulled [^ ]+}" | head -n1)"
}
private=$(python3 -m front --auth bearer --login 'ann:p:ss' --redirect)
try "second mirror, rewritten, with a login" origin.test/team/app:1 <<YAML
mirrors:
  origin.test:
    endpoint: ["http://localhost:1", "http://$private"]
    rewrite: {"^team/(.*)": "copy/\$1"}
configs:
  $private: {auth: {username: ann, password: "p:ss"}}
YAML
try "a mirror without the image" localhost:5000/copy/app:1 <<<"mirrors: {'*': {endpoint: [localhost:5000], rewrite: {'^': no/}}}"
try "misspelt" localhost:5000/copy/app:1 'mirrors\.a\.endpoints' <<<"mirrors: {a: {endpoints: []}}"
try "invalid" localhost:5000/copy/app:1 '/etc/.*' <<<"mirrors: {a: {endpoint: x}}"

key=(-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1)
openssl req -x509 "${key[@]}" -subj /CN=ca -keyout ca.key -out ca.crt
openssl req -x509 "${key[@]}" -subj /CN=peer -CA ca.crt -CAkey ca.key -keyout peer.key -out peer.crt \
  -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:secure.test,DNS:mutual.test
# serve PORT CLIENT-CAS
serve() {
  jq --argjson cas "$2" ".http = {addr: \"127.0.0.1:$1\", tls: {certificate: \"peer.crt\", key: \"peer.key\", clientcas: \$cas}}" \
    /etc/lab-registry.yml >"$1.yml"
  docker-registry serve "$1.yml" >"$1.log" 2>&1 &
  eventually 30 curl -s --cacert ca.crt --cert peer.crt --key peer.key "https://secure.test:$1/v2/"
}
serve 443 '[]'
serve 8443 '["ca.crt"]'
try "unknown CA" secure.test/copy/app:1 'invalid peer certificate' </dev/null
try "private CA" secure.test/copy/app:1 <<<"configs: {secure.test: {tls: {ca_file: $PWD/ca.crt}}}"
SSL_CERT_FILE=/dev/null SSL_CERT_DIR=/nowhere \
  try "private CA on a host with no other" secure.test/copy/app:1 <<<"configs: {secure.test: {tls: {ca_file: $PWD/ca.crt}}}"
try "not verified" secure.test/copy/app:1 <<<"configs: {secure.test: {tls: {insecure_skip_verify: true}}}"
try "no client certificate" mutual.test:8443/copy/app:1 'failed to pull' <<<"configs: {'*': {tls: {ca_file: $PWD/ca.crt}}}"
try "client certificate" mutual.test:8443/copy/app:1 \
  <<<"configs: {'*': {tls: {ca_file: $PWD/ca.crt, cert_file: $PWD/peer.crt, key_file: $PWD/peer.key}}}"

python3 - >proxy.log <<'PY' &
import os, select, socket, socketserver
class Tunnel(socketserver.BaseRequestHandler):
    def handle(self):
        # One write, since layers are fetched at once.
        os.write(1, self.request.recv(4096).split(b"\r\n")[0] + b"\n")
        ends = [self.request, socket.create_connection(("127.0.0.1", 443))]
        self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        while data := (ready := select.select(ends, [], [])[0][0]).recv(65536):
            ends[ready is ends[0]].sendall(data)
server = socketserver.ThreadingTCPServer(("127.0.0.1", 3128), Tunnel)
print("listening", flush=True)
server.serve_forever()
PY
eventually 30 grep -q listening proxy.log
HTTPS_PROXY=http://127.0.0.1:3128 try "proxy" far.test/copy/app:1 <<<"configs: {far.test: {tls: {insecure_skip_verify: true}}}"
echo "it was asked: $(grep CONNECT proxy.log | sort -u)"

picky=$(python3 - <<'PY'
import front, sys
from urllib.parse import parse_qs
def trade(self):
    form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
    self.grant(form["grant_type"] + form["refresh_token"] == ["refresh_token", "a&b"])
front.Front.do_POST, sys.argv = trade, ["front", "--auth", "bearer", "--login", "no:body"]
front.main()
PY
)
try "identity token" "$picky/copy/app:1" ^pulled <<<"configs: {'*': {auth: {identity_token: 'a&b'}}}"
try "wrong identity token" "$picky/copy/app:1" 'token service.*' <<<"configs: {'*': {auth: {identity_token: a}}}"

mkdir -p /var/lib/kubelet
jq -n "{auths: {\"$private\": {auth: (\"ann:p:ss\" | @base64)}}}" >/var/lib/kubelet/config.json
try "the node's config.json" "$private/copy/app:1" ^pulled </dev/null
cat said >&2
