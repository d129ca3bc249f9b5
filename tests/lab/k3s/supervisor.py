"""Stands in for one k3s 1.34 server, in front of the lab's real API server: `supervisor.py ADDRESS`.

It answers as k3s's pkg/server/handlers do, and passes every other request on as the user of the client's certificate.
Unlike k3s it speaks only HTTP/1.1. All servers share the folder /run/k3s, in which a case sets:

  agent-token   the password of the user `node`
  lifetime      how many seconds a new certificate lasts
  skew          how many seconds the Date header is ahead
  config.json   fields that replace those of /v1-k3s/config
  legacy        if it exists, the server signs a key of its own and sends that along
"""

import base64
import json
import select
import socket
import ssl
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import authority
import cloud
import tunnel
from api import FOLDER, api, connect_as_admin

PORT = 6444
ADDRESS = sys.argv[1]
AGENT_GROUPS = {"k3s:agent", "system:nodes", "system:bootstrappers"}
PODS = {"IP": "10.244.0.0", "Mask": "//8AAA=="}
SERVICES = {"IP": "10.96.0.0", "Mask": "//8AAA=="}
CONFIG = {
    "ClusterDNS": "10.96.0.10", "ClusterDNSs": ["10.96.0.10"], "ClusterDomain": "k3s.test",
    "ClusterIPRange": PODS, "ClusterIPRanges": [PODS], "ServiceIPRange": SERVICES, "ServiceIPRanges": [SERVICES],
    "DisableCCM": False, "DisableNPC": False, "DisableKubeProxy": False, "DisableServiceLB": False,
    "FlannelBackend": "vxlan", "FlannelIPv6Masq": False, "FlannelExternalIP": False, "EmbeddedRegistry": False,
    "EgressSelectorMode": "agent", "HTTPSPort": PORT, "SupervisorPort": PORT,
    "ServiceNodePortRange": {"Base": 30000, "Size": 2768},
}


class Refusal(Exception):
    """A status code and a message."""


def setting(name: str, default: str) -> str:
    return (FOLDER / name).read_text().strip() if (FOLDER / name).exists() else default


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    connection: ssl.SSLSocket

    def date_time_string(self, timestamp: float | None = None) -> str:
        return super().date_time_string(time.time() + int(setting("skew", "0")))

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        print(ADDRESS, self.command, self.path, code, flush=True)

    def answer(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def handle_any(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            if self.path == "/cacerts":
                self.answer(200, authority.SERVER.with_suffix(".crt").read_bytes())
            elif self.path == "/v1-k3s/connect":
                tunnel.accept(self, self.user({"system:nodes"})[0].removeprefix("system:node:"))
            elif self.path.startswith("/v1-k3s/"):
                self.answer(200, self.supervise(self.path.removeprefix("/v1-k3s/"), self.user(AGENT_GROUPS)[0], body))
            else:
                self.pass_on(body)
        except Refusal as refusal:
            code, message = refusal.args
            self.answer(code, json.dumps({"kind": "Status", "status": "Failure", "code": code, "message": message}).encode())

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = handle_any

    def certified_user(self) -> tuple[str, list[str]] | None:
        subject = [pair for part in (self.connection.getpeercert() or {}).get("subject", []) for pair in part]
        names = [value for key, value in subject if key == "commonName"]
        return (names[0], [value for key, value in subject if key == "organizationName"]) if names else None

    def user(self, roles: set[str]) -> tuple[str, list[str]]:
        """The password counts first, then a certificate, then a bootstrap token."""
        scheme, _, secret = self.headers.get("Authorization", "").partition(" ")
        user = self.certified_user()
        if scheme == "Basic" and base64.b64decode(secret).decode() == "node:" + setting("agent-token", ""):
            user = ("node", ["k3s:agent"])
        if not user and scheme == "Bearer":
            review = api("POST", "/apis/authentication.k8s.io/v1/tokenreviews", {"spec": {"token": secret}})["status"]
            user = (review["user"]["username"], review["user"]["groups"]) if review.get("authenticated") else None
        if not user and scheme:
            raise Refusal(401, "not authorized")
        if not user or not roles & set(user[1]):
            raise Refusal(403, "forbidden")
        return user

    def supervise(self, name: str, user: str, body: bytes) -> bytes:
        def sign(signer: authority.Path, subject: str, extensions: str = "extendedKeyUsage=clientAuth") -> bytes:
            request = None if (FOLDER / "legacy").exists() or self.command != "POST" else body
            return authority.sign(signer, subject, extensions, request, int(setting("lifetime", "31536000")))

        match name:
            case "config":
                return json.dumps(CONFIG | json.loads(setting("config.json", "{}"))).encode()
            case "readyz":
                return b"ok"
            case "client-ca.crt":
                return authority.CLIENT.with_suffix(".crt").read_bytes()
            case "server-ca.crt":
                return authority.SERVER.with_suffix(".crt").read_bytes()
            case "apiservers":
                endpoints = api("GET", "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes")["endpoints"]
                return json.dumps([f"{address}:{PORT}" for one in endpoints for address in one["addresses"]]).encode()
            case "serving-kubelet.crt":
                node = self.verified_node(user)
                addresses = ["127.0.0.1", "::1", *filter(None, self.headers.get("k3s-Node-IP", "").split(","))]
                names = ",".join([f"DNS:{node}", "DNS:localhost", *(f"IP:{address}" for address in addresses)])
                return sign(authority.SERVER, f"/CN={node}", f"extendedKeyUsage=serverAuth\nsubjectAltName={names}")
            case "client-kubelet.crt":
                return sign(authority.CLIENT, f"/O=system:nodes/CN=system:node:{self.verified_node(user)}")
            case "client-kube-proxy.crt":
                return sign(authority.CLIENT, "/CN=system:kube-proxy")
            case "client-k3s-controller.crt":
                return sign(authority.CLIENT, "/CN=system:k3s-controller")
        raise Refusal(404, "not found")

    def verified_node(self, user: str) -> str:
        name = self.headers.get("k3s-Node-Name", "").lower()
        password = self.headers.get("k3s-Node-Password", "")
        if not name or not password:
            raise Refusal(400, "the node's name or password is not set")
        if user.startswith("system:node:") and user != f"system:node:{name}":
            raise Refusal(400, "the header names another node than the certificate")
        if user.startswith("system:node:") and api("GET", f"/api/v1/nodes/{name}").get("kind") != "Node":
            raise Refusal(401, "the certificate's node does not exist")
        known = FOLDER / f"{name}.node-password"
        if not known.exists():
            known.write_text(password)
        if known.read_text().strip() != password:
            raise Refusal(403, "the node's password does not match")
        return name

    def pass_on(self, body: bytes) -> None:
        """One request a connection, so that the answer, which may be a watch, is only copied."""
        user = self.certified_user()
        if not user:
            raise Refusal(401, "not authorized")
        headers = [(key, value) for key, value in self.headers.items() if key.lower() not in ("authorization", "connection")]
        headers += [("Connection", "close"), ("Impersonate-User", user[0])] + [("Impersonate-Group", one) for one in user[1]]
        lines = [self.requestline, *(f"{key}: {value}" for key, value in headers), "", ""]
        self.close_connection = True
        with connect_as_admin() as upstream:
            upstream.sendall("\r\n".join(lines).encode() + body)
            while chunk := upstream.recv(65536):
                if select.select([self.connection], [], [], 0)[0]:
                    return
                self.wfile.write(chunk)


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def finish_request(self, request: socket.socket, address: tuple[str, int]) -> None:
        try:
            with context.wrap_socket(request, server_side=True) as secured:
                Handler(secured, address, self)
        except OSError as error:
            print(ADDRESS, "a connection has ended:", error, flush=True)


own = FOLDER / f"{ADDRESS}.pem"
# As behind a forwarded port, the certificate does not name the address that the node dials.
own.write_bytes(authority.sign(authority.SERVER, "/CN=k3s", "extendedKeyUsage=serverAuth\nsubjectAltName=DNS:kubernetes.default.svc"))
context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=authority.CLIENT.with_suffix(".crt"))
context.load_cert_chain(own)
context.verify_mode = ssl.CERT_OPTIONAL
threading.Thread(target=cloud.initialise_nodes, daemon=True).start()
threading.Thread(target=tunnel.serve_egress, args=[FOLDER / f"{ADDRESS}.sock"], daemon=True).start()
Server((ADDRESS, PORT), Handler).serve_forever()
