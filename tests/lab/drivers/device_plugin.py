"""A device plugin for lab.test/widget. The file `health` lists its devices, one `ID HEALTH [NUMA-NODE...]` a line."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc
from wire import Message, Schema, Service, call, encode, serve

FOLDER = "/var/lib/kubelet/device-plugins"
SOCKET = f"{FOLDER}/widget.sock"
IDS: Schema = {1: ("ids", [str])}
DEVICE: Schema = {1: ("id", str), 2: ("health", str), 3: ("topology", {1: ("nodes", [{1: ("id", int)}])})}
GRANT: Schema = {
    1: ("envs", dict),
    2: ("mounts", [{1: ("inside", str), 2: ("host", str), 3: ("readOnly", bool)}]),
    3: ("devices", [{1: ("inside", str), 2: ("host", str), 3: ("permissions", str)}]),
}
plugin = Service("v1beta1.DevicePlugin")
plugin.unary("GetDevicePluginOptions", {}, {1: ("preStart", bool), 2: ("prefers", bool)})(
    lambda _: {"preStart": True, "prefers": True})
plugin.unary("PreStartContainer", IDS, {})(lambda _: None)


def device(line: str) -> Message:
    name, health, *nodes = line.split()
    topology = {"topology": {"nodes": [{"id": int(node)} for node in nodes]}} if nodes else {}
    return {"id": name, "health": health, **topology}


@plugin.stream("ListAndWatch", {1: ("devices", [DEVICE])})
def list_and_watch(is_active: Callable[[], bool]) -> Iterator[Message]:
    sent = None
    while is_active():
        if (text := Path("health").read_text()) != sent:
            sent = text
            yield {"devices": [device(line) for line in text.splitlines()]}
        time.sleep(0.1)


@plugin.unary("GetPreferredAllocation", {1: ("each", [{1: ("free", [str]), 2: ("needed", [str]), 3: ("count", int)}])},
              {1: ("each", [IDS])})
def prefer_the_last(request: Message) -> Message:
    def choose(one: Message) -> list[str]:
        needed = one.get("needed", [])
        return (needed + sorted(set(one["free"]) - set(needed), reverse=True))[:one["count"]]

    return {"each": [{"ids": choose(one)} for one in request["each"]]}


@plugin.unary("Allocate", {1: ("each", [IDS])}, {1: ("each", [GRANT])})
def allocate(request: Message) -> Message:
    return {"each": [{
        "envs": {"WIDGETS": "+".join(sorted(one["ids"]))},
        "mounts": [{"inside": "/firmware", "host": os.path.abspath("firmware"), "readOnly": True}],
        "devices": [{"inside": f"/dev/widget-{name}", "host": "/dev/zero", "permissions": "r"} for name in one["ids"]],
    } for one in request["each"]]}


def register() -> bool:
    request = encode({1: ("version", str), 2: ("endpoint", str), 3: ("resource", str)},
                     {"version": "v1beta1", "endpoint": "widget.sock", "resource": "lab.test/widget"})
    try:
        call(f"{FOLDER}/kubelet.sock", "/v1beta1.Registration/Register", request)
    except grpc.RpcError:
        return False
    return True


# A node that starts removes the plugins' sockets, which tells them to register again.
while True:
    server, registered = serve(SOCKET, plugin), False
    while os.path.exists(SOCKET):
        registered = registered or register()
        time.sleep(0.1)
    server.stop(0).wait()
