"""csi.py NAME: a CSI node plugin whose volumes are the folders `data/HANDLE`. A block volume is a device node there."""

import os
import subprocess
import sys
from pathlib import Path

from wire import Message, Schema, Service, register

STAGE, STATS, EXPAND = 1, 2, 3
BYTES, INODES = 1, 2
CAPABILITY: Schema = {
    1: ("block", {}),
    2: ("mount", {1: ("fsType", str), 2: ("flags", [str]), 3: ("group", str)}),
    3: ("access", {1: ("mode", int)}),
}
USAGE: Schema = {1: ("free", int), 2: ("all", int), 3: ("used", int), 4: ("unit", int)}
ID = ("id", str)
node = Service("csi.v1.Node")


def is_mounted(path: str) -> bool:
    return any(line.split()[1] == path for line in Path("/proc/self/mounts").read_text().splitlines())


def bind(source: str, target: str) -> None:
    if not is_mounted(target):
        subprocess.run(["mount", "--bind", source, target], check=True)


def unbind(target: str) -> None:
    if is_mounted(target):
        subprocess.run(["umount", target], check=True)


def storage(request: Message) -> str:
    path = f"data/{request['id']}"
    if "mount" in request["capability"]:
        os.makedirs(path, exist_ok=True)
    return path


@node.unary("NodeGetInfo", {}, {1: ("node", str), 2: ("most", int), 3: ("topology", {1: ("segments", dict)})})
def info(_: Message) -> Message:
    most = int(Path("most-volumes").read_text()) if os.path.exists("most-volumes") else 12
    return {"node": "shelf-7", "most": most, "topology": {"segments": {"lab.test/rack": "north"}}}


@node.unary("NodeGetCapabilities", {}, {1: ("all", [{1: ("rpc", {1: ("type", int)})}])})
def capabilities(_: Message) -> Message:
    return {"all": [{"rpc": {"type": kind}} for kind in (STAGE, STATS, EXPAND)]}


@node.unary("NodeStageVolume", {1: ID, 2: ("attachment", dict), 3: ("staging", str), 4: ("capability", CAPABILITY),
                                5: ("secrets", dict), 6: ("context", dict)}, {})
def stage(request: Message) -> None:
    if "mount" in request["capability"]:
        bind(storage(request), request["staging"])


@node.unary("NodeUnstageVolume", {1: ID, 2: ("staging", str)}, {})
def unstage(request: Message) -> None:
    unbind(request["staging"])


@node.unary("NodePublishVolume", {1: ID, 2: ("attachment", dict), 3: ("staging", str), 4: ("target", str),
                                  5: ("capability", CAPABILITY), 6: ("readOnly", bool), 7: ("secrets", dict),
                                  8: ("context", dict)}, {})
def publish(request: Message) -> None:
    target = Path(request["target"])
    if "block" in request["capability"]:
        target.touch()
        bind(storage(request), str(target))
    else:
        target.mkdir(exist_ok=True)
        bind(request.get("staging") or storage(request), str(target))


@node.unary("NodeUnpublishVolume", {1: ID, 2: ("target", str)}, {})
def unpublish(request: Message) -> None:
    target = Path(request["target"])
    unbind(str(target))
    if target.is_dir():
        target.rmdir()
    else:
        target.unlink(missing_ok=True)


@node.unary("NodeGetVolumeStats", {1: ID}, {1: ("usage", [USAGE])})
def stats(_: Message) -> Message:
    return {"usage": [{"free": 700, "all": 1000, "used": 300, "unit": BYTES}, {"free": 8, "all": 10, "used": 2, "unit": INODES}]}


node.unary("NodeExpandVolume", {1: ID, 2: ("target", str), 3: ("size", {1: ("required", int)}), 4: ("staging", str)}, {})(
    lambda _: None)

register("CSIPlugin", sys.argv[1], "1.0.0", node)
