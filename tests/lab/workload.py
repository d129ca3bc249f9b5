"""What the benchmarks share: making and deleting pods, timing that, and reading what the node uses."""

import contextlib
import http.client
import json
import os
import ssl
import subprocess
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cluster
import images
from isolation import CGROUPS, NODE_IP, NODE_NAME

PODS = "/api/v1/namespaces/default/pods"
BUSYBOX = f"{images.REGISTRY}/busybox:1"
FULL_NODE, CROWDED_NODE = 110, 1000
TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
# A run with --bare has no control plane.
if cluster.PKI.exists():
    TLS.load_verify_locations(cluster.PKI / "ca.crt")
    TLS.load_cert_chain(cluster.PKI / "admin.crt", cluster.PKI / "admin.key")
ready_at: dict[str, float] = {}
gone_at: dict[str, float] = {}


def call(method: str, path: str, body: Any = None) -> http.client.HTTPResponse:
    connection = http.client.HTTPSConnection(NODE_IP, 6443, context=TLS)
    connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
    reply = connection.getresponse()
    if reply.status >= 300:
        raise SystemExit(f"{method} {path}: {reply.read()!r}")
    return reply


def watch_pods() -> None:
    version = ""
    # A busy API server drops its slowest watchers.
    while True:
        for line in call("GET", f"{PODS}?watch=1&resourceVersion={version}"):
            event = json.loads(line)
            metadata, status = event["object"]["metadata"], event["object"]["status"]
            name, version = metadata["name"], metadata["resourceVersion"]
            if event["type"] == "DELETED":
                gone_at[name] = time.time()
            elif any(c["type"] == "Ready" and c["status"] == "True" for c in status.get("conditions", [])):
                ready_at.setdefault(name, time.time())


def create(name: str, image: str = BUSYBOX, host_network: bool = False, **container: Any) -> None:
    command = ["sh", "-c", "trap 'exit 0' TERM; echo up; sleep 86400 & wait"]
    call("POST", PODS, {"metadata": {"name": name}, "spec": {
        "nodeName": NODE_NAME, "hostNetwork": host_network, "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [{"name": "main", "image": image, "command": command, **container}]}})


def create_server(name: str) -> None:
    create(name, command=["sh", "-c", "trap 'exit 0' TERM; hostname >/tmp/name; httpd -p 8080 -h /tmp; sleep 86400 & wait"],
           livenessProbe={"httpGet": {"path": "/name", "port": 8080}, "timeoutSeconds": 10})


def push_large_image() -> str:
    """Two large programs and a tree of small files."""
    def tar(path: Path) -> bytes:
        return subprocess.check_output(["tar", "-c", "--exclude=site-packages", "--exclude=__pycache__",
                                        "-C", path.parent, path.name])

    tools = Path(os.environ["PATH"].split(":")[0])
    parts = [tools / "kubectl", tools / "kube-proxy", Path(sysconfig.get_path("stdlib"))]
    images.push("large:1", [images.busybox_layer(), *map(tar, parts)])
    return f"{images.REGISTRY}/large:1"


def address_of(name: str) -> str:
    return json.load(call("GET", f"{PODS}/{name}"))["status"]["podIP"]


def delete(name: str) -> None:
    call("DELETE", f"{PODS}/{name}")


def timed(act: Callable[[str], None], names: list[str], done_at: dict[str, float]) -> float:
    """Seconds from the first request until the API server shows the last pod done."""
    began = time.time()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(act, names))
    cluster.wait(f"pods {names[0]}..", lambda: all(name in done_at for name in names), 600)
    return max(done_at[name] for name in names) - began


def node_processes() -> Iterator[Path]:
    """Every process but the lab's own and the workload's: daemons, shims, monitors, pause."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.readlink(process / "exe") != "/bin/busybox" and ":/control" not in (process / "cgroup").read_text():
                yield process


def total(file: str, key: str) -> int:
    values = 0
    for process in node_processes():
        with contextlib.suppress(OSError):
            values += next(int(line.split()[1]) for line in (process / file).read_text().splitlines()
                           if line.startswith(f"{key}:"))
    return values


def cpu_ms() -> float:
    root = CGROUPS / "unified" if (CGROUPS / "unified").exists() else CGROUPS
    everything, lab = (int((folder / "cpu.stat").read_text().split()[1]) for folder in (root, root / "control"))
    return (everything - lab) / 1000


def start_warm_node() -> None:
    threading.Thread(target=watch_pods, daemon=True).start()
    cluster.start_node(os.environ["LAB_NODE"])
    cluster.wait_for_node()
    timed(create, ["warm-up"], ready_at)
    timed(delete, ["warm-up"], gone_at)
