"""The lab's API server, as its admin."""

import http.client
import json
import socket
import ssl
from pathlib import Path
from typing import Any

FOLDER = Path("/run/k3s")
PKI = Path("/etc/kubernetes/pki")
CONTEXT = ssl.create_default_context(cafile=PKI / "ca.crt")
CONTEXT.load_cert_chain(PKI / "admin.crt", PKI / "admin.key")


def connect_as_admin() -> ssl.SSLSocket:
    return CONTEXT.wrap_socket(socket.create_connection(("127.0.0.1", 6443)), server_hostname="127.0.0.1")


def api(method: str, path: str, body: object = None) -> Any:
    connection = http.client.HTTPSConnection("127.0.0.1", 6443, context=CONTEXT)
    kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
    connection.request(method, path, None if body is None else json.dumps(body), {"Content-Type": kind})
    with connection.getresponse() as answer:
        return json.load(answer)
