"""Makes the lab's API server look like one of 1.37 on port 28080, over plain HTTP, signed in as the node.

- The JSON in an object's annotation `newer` is merged into the object, lists by position.
- Each write is appended to `sent`, as the node made it. A pod's `status.resources` is kept.
- PodCertificateRequests of v1 are signed at once by the lab's CA, and are due for renewal at once.
- kubectl's WebSockets are passed to the node as they are.
"""

import base64
import contextlib
import http.client
import json
import re
import select
import socket
import ssl
import subprocess
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PKI = "/etc/kubernetes/pki"
RESOURCES = {}
CERTIFICATES = {}


def login(user):
    tls = ssl.create_default_context(cafile=f"{PKI}/ca.crt")
    tls.load_cert_chain(f"{PKI}/{user}.crt", f"{PKI}/{user}.key")
    return tls


def merged(old, new):
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: merged(old.get(key), value) for key, value in new.items()}
    if isinstance(old, list) and isinstance(new, list):
        return [merged(*pair) for pair in zip(old, new, strict=False)] + old[len(new):]
    return new


def newer(thing):
    if "object" in thing:
        return thing | {"object": newer(thing["object"])}
    if thing.get("items"):
        return thing | {"items": [newer(item) for item in thing["items"]]}
    metadata = thing.get("metadata", {})
    if metadata.get("uid") in RESOURCES:
        thing["status"]["resources"] = RESOURCES[metadata["uid"]]
    return merged(thing, json.loads(metadata.get("annotations", {}).get("newer", "{}")))


def issue(request):
    stub = base64.b64decode(request["spec"]["stubPKCS10Request"])
    sign = f"openssl x509 -req -inform DER -subj /CN=pod -CA {PKI}/ca.crt -CAkey {PKI}/ca.key -set_serial {len(CERTIFICATES)}"
    chain = subprocess.run(sign.split(), input=stub, stdout=subprocess.PIPE, check=True).stdout.decode()
    name = f"req-{len(CERTIFICATES)}"
    CERTIFICATES[name] = {
        "metadata": {"name": name, "creationTimestamp": "2030-01-01T00:00:00Z"},
        "status": {"conditions": [{"type": "Issued", "status": "True"}], "certificateChain": chain,
                   "beginRefreshAt": "2030-01-01T00:00:01Z", "notAfter": "2030-01-01T01:00:00Z"}}
    return CERTIFICATES[name]


class Front(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self, code, lines):
        self.send_response(code)
        self.send_header("Content-Type", "application/json")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        with contextlib.suppress(OSError, http.client.HTTPException):
            for line in lines:
                part = json.dumps(line).encode() + b"\n"
                self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
            self.wfile.write(b"0\r\n\r\n")

    def splice(self):
        self.close_connection = True
        if self.headers["Upgrade"].lower() != "websocket":
            return self.answer(400, [])
        namespace, pod, verb, query = re.match(r"/api/v1/namespaces/(.*)/pods/(.*?)/(\w+)\??(.*)", self.path).groups()
        for ours, theirs in (("stdin", "input"), ("stdout", "output"), ("stderr", "error")):
            query = query.replace(f"{ours}=true", f"{theirs}=1")
        path = f"/portForward/{namespace}/{pod}" if verb == "portforward" else f"/{verb}/{namespace}/{pod}/main?{query}"
        tls = login("admin")
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        with tls.wrap_socket(socket.create_connection(("127.0.0.1", 10250))) as node:
            headers = "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())
            node.sendall(f"GET {path} HTTP/1.1\r\n{headers}\r\n".encode())
            other = {node: self.connection, self.connection: node}
            while data := (source := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[source].sendall(data)

    def relay(self):
        if "Upgrade" in self.headers:
            return self.splice()
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if body:
            sent = json.loads(body)
            with open("sent", "a") as log:
                log.write(json.dumps({"path": self.path, "body": sent}) + "\n")
            if "/pods/" in self.path and "resources" in sent.get("status", {}):
                RESOURCES[sent["metadata"]["uid"]] = sent["status"]["resources"]
        if re.match("/apis/certificates.k8s.io/v1/.*/podcertificaterequests", self.path):
            return self.answer(200, [issue(sent) if body else CERTIFICATES[self.path.rsplit("/", 1)[1]]])
        with contextlib.closing(http.client.HTTPSConnection("10.77.0.1", 6443, context=login("kubelet"))) as server:
            server.request(self.command, self.path, body, {"Content-Type": self.headers.get("Content-Type", "")})
            answer = server.getresponse()
            is_json = "json" in answer.getheader("Content-Type", "")
            texts = answer if "watch=true" in self.path else [answer.read()] if is_json else []
            self.answer(answer.status, (newer(json.loads(text)) for text in texts))

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay

    def log_message(self, *_):
        pass


ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer(("127.0.0.1", 28080), Front).serve_forever()
