"""Stand-ins for the images of Kubernetes' end-to-end suite, served under their real names inside a run."""

import re
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import cluster
import cri_images
from cri_images import E2E, program
from images import busybox_layer, entry, folder, layer, push_image, symlink

PRIVATE_ADDRESS = "127.0.0.2"
# Debian's busybox shell drops variables with names such as data-1, which the real image's passes on.
SHELL = b"""#!/bin/bash
[[ $* == "-c env" ]] && exec env
exec -a /bin/sh /bin/busybox "$@"
"""


def push(reference: str, layers: list[bytes], **config: Any) -> None:
    push_image(reference, layers, config, form="tar")


def with_libraries(*programs: str) -> bytes:
    """Some of this machine's programs, with the libraries that they load."""
    listed = subprocess.check_output(["ldd", *programs], text=True)
    files = {*programs, *re.findall(r"(/\S+) \(0x", listed)}
    return layer([entry(file.lstrip("/"), Path(file).read_bytes(), mode=0o755) for file in sorted(files)])


def push_all(agnhost: Path) -> None:
    base = [busybox_layer(), with_libraries("/bin/bash", "/usr/bin/printenv"),
            # The specs for fsGroup read a file's group from `ls -l`, so 1000 must have no name.
            layer([entry("bin/sh", SHELL, mode=0o755), folder("var"), entry("etc/group", b"root:x:0:\nnobody:x:65534:\n")])]
    push(f"{E2E}/busybox:1.37.0-1", base, Cmd=["sh"])
    push(f"{E2E}/nonroot:1.4", base, Cmd=["sh"], User="1234")
    push("authenticated-image-pulling/alpine:3.7", base, Cmd=["sh"])
    push("pause:3.10.1", [layer([entry("pause", Path("/usr/bin/catatonit").read_bytes(), mode=0o755)])],
         Entrypoint=["/pause", "-P"], User="65535:65535")
    push(f"{E2E}/nonewprivs:1.3", [*base, cri_images.setuid_layer()], Cmd=cri_images.REPORT_EFFECTIVE_UID)

    tools = with_libraries("/usr/bin/curl", "/bin/nc.openbsd")
    server = program("serve", "trap 'exit 0' TERM; httpd -f -p 80 -h /www & wait")
    for name, page in {"httpd:2.4.38-4": "It works!", "httpd:2.4.39-4": "It works! ", "nginx:1.14-4": "Welcome to nginx!",
                       "nginx:1.15-4": "Welcome to nginx! ", "nautilus:1.7": "nautilus.jpg", "kitten:1.7": "kitten.jpg"}.items():
        site = layer([folder("www"), entry("www/index.html", f"<html><body><h1>{page}</h1></body></html>\n".encode()),
                      entry("www/data.json", f'{{"image": "{page}"}}\n'.encode())])
        push(f"{E2E}/{name}", [*base, tools, server, site], Cmd=["serve"])

    dns_tools = with_libraries("/usr/bin/dig", "/usr/bin/nslookup", "/usr/bin/getent")
    own = layer([
        entry("agnhost", agnhost.read_bytes(), mode=0o755), symlink("agnhost-2", "agnhost"),
        # Busybox's shell would run its own nc, which has no UDP.
        symlink("bin/sh", "bash"), symlink("bin/nc", "nc.openbsd"), folder("uploads"),
        entry("localhost.crt", (cluster.PKI / "apiserver.crt").read_bytes()),
        entry("localhost.key", (cluster.PKI / "apiserver.key").read_bytes()),
        entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\nuser-defined-in-image:x:1000:1000::/:/bin/sh\n"),
        entry("etc/group", b"root:x:0:\nuser-defined-in-image:x:1000:\n"
                           b"group-defined-in-image:x:50000:user-defined-in-image\n")])
    for tag in ("2.56", "2.54"):
        push(f"{E2E}/agnhost:{tag}", [*base, tools, dns_tools, own], Entrypoint=["/agnhost"], Cmd=["pause"])
    # The specs for block volumes give dd flags that busybox lacks.
    push(f"{E2E}/jessie-dnsutils:1.7", [*base, dns_tools, with_libraries("/usr/bin/dd"), layer([symlink("bin/sh", "bash")])],
         Cmd=["sh"])


class PrivateRegistry(BaseHTTPRequestHandler):
    """Wants a login, takes any, and sends its holder on to the open registry."""

    def answer(self) -> None:
        signed_in = "Authorization" in self.headers
        self.send_response(307 if signed_in else 401)
        if signed_in:
            self.send_header("Location", f"https://registry.k8s.io{self.path}")
        else:
            self.send_header("WWW-Authenticate", 'Basic realm="lab"')
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD = answer

    def log_message(self, format: str, *args: Any) -> None:
        pass


def serve() -> None:
    hosts = Path("/etc/hosts")
    cri_images.serve()
    hosts.write_text(hosts.read_text().replace(" gcr.io", "") + f"{PRIVATE_ADDRESS} gcr.io\n")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cluster.PKI / "registry.crt", cluster.PKI / "registry.key")
    server = ThreadingHTTPServer((PRIVATE_ADDRESS, 443), PrivateRegistry)
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
