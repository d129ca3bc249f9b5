"""A node seen from its own machine: its pods by the read-only port, and what it holds by the kernel's word.

Tests import this inside the emulated guest, so it imports little and starts few programs.
"""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable

MANIFESTS = "/run/manifests"
LOG = "/run/node.log"
NAME = "box"
CONFIGURATION = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "staticPodPath": MANIFESTS,
    "cgroupDriver": "cgroupfs", "readOnlyPort": 10255, "address": "127.0.0.1",
    "authentication": {"webhook": {"enabled": False}}, "authorization": {"mode": "AlwaysAllow"},
}
FOLDERS = ["/var/lib/coracle", "/var/lib/kubelet", "/var/lib/cni", "/var/log/pods", "/var/log/containers",
           "/run/coracle", "/run/netns"]


def read(path: str) -> str:
    """Nothing, if the file or its process is gone."""
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except (FileNotFoundError, ProcessLookupError):
        return ""


def write(path: str, content: object) -> None:
    """Puts JSON in place by a rename."""
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    with open(f"{folder}/.{name}", "w") as file:
        json.dump(content, file)
    os.rename(f"{folder}/.{name}", path)


def expect(what: str, fault: Callable[[], object], seconds: float = 180, pause: float = 0.1) -> None:
    """Waits until `fault` returns nothing, or ends the test with what it last returned."""
    deadline = time.monotonic() + seconds
    while found := fault():
        if time.monotonic() >= deadline:
            sys.exit(f"FAIL {what}: {found}")
        time.sleep(pause)


def enter_guest() -> None:
    """Puts the node's folders on the guest's disk."""
    if "lab_guest=" not in read("/proc/cmdline"):
        sys.exit("this is for the lab's guest only")
    subprocess.run(["/bin/busybox", "sh", "-ec", """mkdir -p /var/tmp/lib /var/tmp/log /run/work
        mount --bind /var/tmp/lib /var/lib; mount --bind /var/tmp/log /var/log; mount --make-rshared /"""], check=True)


def start(binary: str, *flags: str) -> subprocess.Popen[bytes]:
    write("/run/kubelet.json", CONFIGURATION)
    with open(LOG, "a") as log:
        return subprocess.Popen([binary, "--config=/run/kubelet.json", f"--hostname-override={NAME}", *flags],
                                stdout=log, stderr=log)


def pod(name: str, image: str, script: str, container: dict | None = None, **spec: object) -> dict:
    """A pod that sees /run/work as /work, and each further volume under its name."""
    volumes = [{"name": "work", "hostPath": {"path": "/run/work"}}]
    if isinstance(more := spec.pop("volumes", None), list):
        volumes += more
    main = {"name": "main", "image": image, "command": ["sh", "-c", script],
            "volumeMounts": [{"name": volume["name"], "mountPath": f"/{volume['name']}"} for volume in volumes]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": "default"},
            "spec": {"volumes": volumes, "containers": [main | (container or {})], **spec}}


def want(objects: Iterable[dict]) -> None:
    """Makes these the node's manifests."""
    write(f"{MANIFESTS}/all.json", {"apiVersion": "v1", "kind": "List", "items": list(objects)})


def statuses() -> dict[str, dict]:
    """By the name in the manifest. Empty while the node does not answer."""
    try:
        with socket.socket() as port:
            port.connect(("127.0.0.1", 10255))
            port.sendall(b"GET /pods HTTP/1.0\r\n\r\n")
            listed = json.loads(port.makefile("rb").read().partition(b"\r\n\r\n")[2])["items"] or []
    except (ConnectionError, ValueError):
        return {}
    return {each["metadata"]["name"].removesuffix(f"-{NAME}"): each["status"] for each in listed}


def not_in_phase(phase: str, names: Iterable[str]) -> dict[str, object]:
    found = statuses()
    return {name: found.get(name, {}).get("containerStatuses") for name in names if found.get(name, {}).get("phase") != phase}


def processes() -> dict[int, str]:
    """The name of each process that is not the kernel's."""
    stats = {int(pid): read(f"/proc/{pid}/stat") for pid in os.listdir("/proc") if pid.isdigit()}
    kernel_thread = 0x200000
    return {pid: stat[stat.index("(") + 1:stat.rindex(")")] for pid, stat in stats.items()
            if stat and not int(stat.rpartition(")")[2].split()[6]) & kernel_thread}


def files() -> list[str]:
    """All under the node's folders, but for the insides of image layers."""
    found = []
    for top in FOLDERS:
        for folder, folders, names in os.walk(top):
            found += [f"{folder}/{name}" for name in folders + names]
            if folder == "/var/lib/coracle/images/l":
                folders.clear()
    return found


def holdings() -> list[str]:
    """All that pods may leave on a machine. Addresses show as the files that hold them."""
    rules = subprocess.run(["/usr/sbin/nft", "list", "ruleset"], capture_output=True, text=True, check=True).stdout
    return sorted([
        *(f"file {path}" for path in files()),
        *(f"mount {line.split()[1]}" for line in read("/proc/self/mounts").splitlines()),
        *(f"cgroup {folder}" for folder, _, _ in os.walk("/sys/fs/cgroup")),
        *(f"link {name}" for _, name in socket.if_nameindex()),
        *(f"process {name}" for name in processes().values()),
        *(f"rule {line.strip()}" for line in rules.splitlines() if " dport " in line),
    ])


def surplus(found: list[str], known: list[str]) -> list[str]:
    """What `found` has more often than `known`."""
    left = list(found)
    for item in known:
        if item in left:
            left.remove(item)
    return left
