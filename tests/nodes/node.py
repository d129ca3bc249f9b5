"""A machine that runs coracle, and its pods."""

import json
import os
import shutil
import time
from pathlib import Path

import box
import control
import traffic
from machines import Machine

IMAGE_ARCHIVE = "/var/lib/busybox.tar"
CORACLE = os.environ["LAB_NODE"]
FLANNEL = "flannel.alpha.coreos.com/"
START = time.monotonic()


def expect(what: str, observe, wanted: object, seconds: float = 30) -> None:
    """Waits until `observe` returns `wanted`."""
    box.expect(what, lambda: (seen := observe()) != wanted and f"{seen!r}, not {wanted!r}", seconds * traffic.SLOW,
               pause=0.1 * traffic.SLOW)


def say(text: str) -> None:
    print(f"ok [{time.monotonic() - START:.0f}s] {text}", flush=True)


class Node(Machine):
    def __init__(self, name: str, number: int, families: list[int]) -> None:
        super().__init__(name)
        self.number = number
        self.subnets = {family: f"10.244.{number}.0/24" if family == 4 else f"fd44:{number}::/64" for family in families}
        shutil.copy(IMAGE_ARCHIVE, self.disk / "lib/coracle/import")
        box.write(f"{self.disk}/etc/kubeconfig", control.kubeconfig(name))
        box.write(f"{self.disk}/etc/kubelet.yaml", {
            "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "cgroupDriver": "cgroupfs",
            "failSwapOn": False, "oomScoreAdj": 0, "evictionHard": {"nodefs.available": "1Mi"},
            "imageGCHighThresholdPercent": 100})

    def register(self) -> None:
        control.call("POST", control.NODES, {"metadata": {"name": self.name}, "spec": {"podCIDRs": [*self.subnets.values()]}})

    def configure(self, backend: str | None) -> None:
        """A running node takes it up by itself."""
        network = {"builtin": True, "services": True, "policy": True, "backend": backend}
        box.write(f"{self.disk}/etc/config.yaml", {"offlineStart": True, "network": network})

    def start(self) -> None:
        self.run(f"""{CORACLE} --kubeconfig=/etc/coracle/kubeconfig --config=/etc/coracle/kubelet.yaml >>/var/log/node.log 2>&1 &
            echo $! >/run/node.pid""")

    def kill(self) -> None:
        self.run("kill -KILL $(</run/node.pid); while [ -e /proc/$(</run/node.pid) ]; do sleep 0.05; done")

    def log(self) -> str:
        return box.read(f"{self.disk}/log/node.log")

    def object(self) -> dict:
        return control.call("GET", f"{control.NODES}/{self.name}")

    def annotation(self, name: str) -> str | None:
        return self.object()["metadata"].get("annotations", {}).get(FLANNEL + name)

    def routes(self) -> set[str]:
        """The pod ranges that it has routed."""
        return {line.split()[0] for line in self.run("ip -4 route show proto 87; ip -6 route show proto 87").splitlines()}

    def complaints(self, *headings: str) -> str:
        """What `coracle doctor` finds wrong under those headings."""
        checks = json.loads(self.run(f"{CORACLE} doctor -o json 2>/dev/null || true"))["checks"]
        return "\n".join(f"{it['detail']} -> {it['mend']}" for it in checks if it["check"] in headings and it["status"] != "ok")


class Pod:
    def __init__(self, name: str, node: Node, annotations: dict | None = None) -> None:
        self.name = name
        self.node = node
        self.pid = 0
        container = {"name": "main", "image": "example.test/busybox:1", "command": ["sleep", "86400"],
                     "env": [{"name": "POD", "value": name}]}
        control.call("POST", control.PODS, {
            "metadata": {"name": name, "labels": {"name": name}, "annotations": annotations},
            "spec": {"nodeName": node.name, "terminationGracePeriodSeconds": 1, "containers": [container]}})

    def find(self) -> int:
        mine = (it for it in Path("/proc").glob("[0-9]*") if f"\0POD={self.name}\0" in "\0" + box.read(f"{it}/environ"))
        return next((int(it.name) for it in mine if box.read(f"{it}/comm") == "sleep\n"), 0)

    def serve(self, protocols: list[str]) -> None:
        """Waits until it runs. It does not ask the API server, which may be away."""
        expect(f"pod {self.name} runs", lambda: self.find() not in (0, self.pid), True, 60)
        self.pid = self.find()
        for protocol in protocols:
            traffic.serve(self.pid, self.name, protocol)
        listed = json.loads(self.run("ip -json address show eth0 scope global"))[0]["addr_info"]
        self.addresses = {6 if ":" in it["local"] else 4: it["local"] for it in listed if it}

    def run(self, command: str) -> str:
        return os.popen(f"nsenter -t {self.pid} -n {command}").read()

    def mtu(self) -> int:
        return json.loads(self.run("ip -json link show eth0"))[0]["mtu"]

    def ask(self, other: "Pod", family: int, **how) -> str:
        return traffic.ask(self.pid, other.addresses[family], **how)

    def reaches(self, other: "Pod", seconds: float = 30, **how) -> None:
        """In each family, and with its own address as the source."""
        for family, own in self.addresses.items():
            expect(f"{self.name} calls {other.name}", lambda f=family: self.ask(other, f, **how), f"{other.name} {own}", seconds)
