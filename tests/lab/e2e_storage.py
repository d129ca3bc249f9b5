"""Deploys csi-driver-host-path and its sidecars, from PATH, as a pod, and describes it to the end-to-end suite."""

import contextlib
import json
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cluster
from e2e_images import push, with_libraries
from images import REGISTRY, busybox_layer, entry, layer
from isolation import NODE_NAME

NAME = "hostpath.csi.k8s.io"
KUBELET = "/var/lib/kubelet"
SOCKET = f"{KUBELET}/plugins/csi-hostpath/csi.sock"
DATA = Path("/var/lib/csi-hostpath-data")
CONTROLLER = [f"--csi-address={SOCKET}", f"--kubeconfig={cluster.KUBE}/admin.conf", "--kube-api-qps=50"]
# Each is a container, with these arguments.
PROGRAMS = {
    "hostpathplugin": [f"--endpoint=unix://{SOCKET}", f"--nodeid={NODE_NAME}", f"--statedir={DATA}", "--v=3",
                       "--enable-attach", "--check-volume-lifecycle"],
    "csi-node-driver-registrar": [f"--csi-address={SOCKET}", f"--kubelet-registration-path={SOCKET}",
                                  f"--plugin-registration-path={KUBELET}/plugins_registry"],
    "csi-provisioner": CONTROLLER,
    "csi-attacher": CONTROLLER,
    "csi-resizer": CONTROLLER,
}
# The driver calls these, with options that busybox lacks.
TOOLS = ("mount", "umount", "losetup", "findmnt", "fallocate", "cp", "dd")
CAPABILITIES = ("persistence", "block", "fsGroup", "exec", "multipods", "singleNodeVolume", "topology", "pvcDataSource",
                "controllerExpansion", "nodeExpansion", "readWriteOncePod")


def located(program: str) -> str:
    return shutil.which(program) or program


def objects() -> list[dict[str, Any]]:
    folders = {"kubelet": KUBELET, "data": str(DATA), "devices": "/dev", "credentials": str(cluster.KUBE)}
    mounts = [{"name": name, "mountPath": path, "mountPropagation": "Bidirectional" if path == KUBELET else "None"}
              for name, path in folders.items()]
    containers = [{"name": program, "image": f"{REGISTRY}/csi-hostpath:1", "command": [f"/{program}", *arguments],
                   "securityContext": {"privileged": True}, "volumeMounts": mounts}
                  for program, arguments in PROGRAMS.items()]
    return [
        {"apiVersion": "storage.k8s.io/v1", "kind": "CSIDriver", "metadata": {"name": NAME},
         "spec": {"volumeLifecycleModes": ["Persistent", "Ephemeral"], "podInfoOnMount": True, "fsGroupPolicy": "File"}},
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "csi-hostpath"},
         "spec": {"hostNetwork": True, "containers": containers,
                  "volumes": [{"name": name, "hostPath": {"path": path}} for name, path in folders.items()]}}]


def detach_loop_devices() -> None:
    """A block volume takes one of the machine's loop devices, and one that a failed spec leaves would outlive the run."""
    for file in DATA.iterdir():
        attached = subprocess.check_output(["losetup", "--noheadings", "--output=NAME", "--associated", file], text=True)
        for device in attached.split():
            subprocess.run(["losetup", "--detach", device], check=True)


@contextlib.contextmanager
def deployed(scratch: Path) -> Iterator[str]:
    """Gives the flag that makes e2e.test try the driver."""
    programs = layer([entry(name, Path(located(name)).read_bytes(), mode=0o755) for name in PROGRAMS])
    push("csi-hostpath:1", [busybox_layer(), with_libraries(*map(located, TOOLS)), programs],
         Env=["PATH=/usr/sbin:/usr/bin:/bin"])
    DATA.mkdir()
    Path(SOCKET).parent.mkdir(parents=True)
    for manifest in objects():
        subprocess.run(["kubectl", "create", "-f", "-"], input=json.dumps(manifest), text=True, check=True)
    cluster.wait("the CSI driver", lambda: NAME in cluster.kubectl("get", "csinode", NODE_NAME, "-o", "json"))
    description = scratch / "driver.json"
    description.write_text(json.dumps({
        "StorageClass": {"FromName": True}, "InlineVolumes": [{"Shared": False}],
        "DriverInfo": {"Name": NAME, "SupportedSizeRange": {"Min": "1Mi"},
                       "Capabilities": dict.fromkeys(CAPABILITIES, True)}}))
    try:
        yield f"--storage.testdriver={description}"
    finally:
        detach_loop_devices()
