"""An NRI plugin: nri.py INDEX NAME, or with no argument when the runtime starts it.

In its working folder it appends each call to `calls`, and answers with the JSON in `answer.METHOD`. While `hold.METHOD`
exists it withholds the answer, and while `fail.METHOD` exists it refuses. It sends a file `update` as UpdateContainers.
With a file `old`, it takes events only by StateChange, as plugins built before NRI 0.12 do.
"""

import json
import os
import socket
import struct
import sys
import threading
import time
from pathlib import Path

from wire import Message, Schema, decode, encode

NUMBER: Schema = {1: ("value", int)}
RESOURCES: Schema = {
    1: ("memory", {1: ("limit", NUMBER), 3: ("swap", NUMBER)}),
    2: ("cpu", {1: ("shares", NUMBER), 2: ("quota", NUMBER), 3: ("period", NUMBER), 6: ("cpus", str)}),
    5: ("rdt_class", {1: ("value", str)}), 8: ("pids", {1: ("limit", int)})}
MOUNT: Schema = {1: ("destination", str), 2: ("type", str), 3: ("source", str), 4: ("options", [str])}
HOOK: Schema = {1: ("path", str), 2: ("args", [str])}
NAMESPACE: Schema = {1: ("type", str), 2: ("path", str)}
POD: Schema = {
    1: ("id", str), 2: ("name", str), 4: ("namespace", str), 6: ("annotations", dict),
    8: ("linux", {2: ("pod_resources", RESOURCES), 5: ("namespaces", [NAMESPACE])}), 10: ("ips", [str])}
CONTAINER: Schema = {
    1: ("id", str), 2: ("pod_sandbox_id", str), 3: ("name", str), 4: ("state", int), 6: ("annotations", dict),
    7: ("args", [str]), 8: ("env", [str]), 9: ("mounts", [MOUNT]),
    11: ("linux", {3: ("resources", RESOURCES), 5: ("cgroups_path", str)}), 12: ("pid", int), 17: ("exit_code", int)}
ADJUSTMENT: Schema = {
    2: ("annotations", dict), 3: ("mounts", [MOUNT]), 4: ("env", [{1: ("key", str), 2: ("value", str)}]),
    5: ("hooks", {2: ("create_runtime", [HOOK]), 6: ("poststop", [HOOK])}),
    6: ("linux", {
        1: ("devices", [{1: ("path", str), 2: ("type", str), 3: ("major", int), 4: ("minor", int)}]),
        2: ("resources", RESOURCES), 3: ("cgroups_path", str), 4: ("oom_score_adj", NUMBER),
        5: ("io_priority", {1: ("class", int), 2: ("priority", int)}),
        6: ("seccomp_policy", {1: ("default_action", str), 7: ("syscalls", [{1: ("names", [str]), 2: ("action", str)}])}),
        7: ("namespaces", [NAMESPACE]), 8: ("sysctl", dict), 10: ("scheduler", {1: ("policy", int), 2: ("nice", int)})}),
    7: ("rlimits", [{1: ("type", str), 2: ("hard", int), 3: ("soft", int)}]),
    8: ("CDI_devices", [{1: ("name", str)}]), 9: ("args", [str])}
UPDATE: Schema = {1: ("container_id", str), 2: ("linux", {1: ("resources", RESOURCES)}), 3: ("ignore_failure", bool)}
UPDATES: Schema = {1: ("update", [UPDATE])}
EVENT: Schema = {1: ("pod", POD), 2: ("container", CONTAINER), 3: ("linux_resources", RESOURCES)}
# By their numbers in StateChange.
NOTICES = {
    1: "RunPodSandbox", 2: "StopPodSandbox", 3: "RemovePodSandbox", 5: "PostCreateContainer", 6: "StartContainer",
    7: "PostStartContainer", 9: "PostUpdateContainer", 11: "RemoveContainer", 13: "PostUpdatePodSandbox"}
METHODS: dict[str, tuple[Schema, Schema]] = {
    **dict.fromkeys(NOTICES.values(), (EVENT, {})),
    "Configure": ({1: ("config", str), 2: ("runtime_name", str)}, {2: ("events", int)}),
    "Synchronize": ({1: ("pods", [POD]), 2: ("containers", [CONTAINER]), 3: ("more", bool)}, {**UPDATES, 2: ("more", bool)}),
    "UpdatePodSandbox": ({1: ("pod", POD), 3: ("linux_resources", RESOURCES)}, {}),
    "CreateContainer": (EVENT, {1: ("adjust", ADJUSTMENT), 2: ("update", [UPDATE])}),
    "UpdateContainer": (EVENT, UPDATES),
    "StopContainer": (EVENT, UPDATES),
    "StateChange": ({1: ("event", int), 2: ("pod", POD), 3: ("container", CONTAINER)}, {}),
    "ValidateContainerAdjustment": (
        {3: ("adjust", ADJUSTMENT), 6: ("plugins", [{1: ("name", str), 2: ("index", str)}])},
        {1: ("reject", bool), 2: ("reason", str)})}
REQUEST: Schema = {1: ("service", str), 2: ("method", str), 3: ("payload", bytes)}
RESPONSE: Schema = {1: ("status", {1: ("code", int), 2: ("message", str)}), 2: ("payload", bytes)}
PLUGIN_CONNECTION = 1
RUNTIME_CONNECTION = 2
UNKNOWN = 2
UNIMPLEMENTED = 12


def note(call: str, message: Message) -> None:
    with open("calls", "a") as calls:
        calls.write(json.dumps({"call": call, **message}) + "\n")


class Plugin:
    def __init__(self, runtime: socket.socket) -> None:
        self.runtime = runtime
        self.sending = threading.Lock()
        self.next_call = 1
        self.synchronized: Message = {"pods": [], "containers": []}

    def send(self, connection: int, call: int, kind: int, body: bytes) -> None:
        message = struct.pack(">IIBB", len(body), call, kind, 0) + body
        with self.sending:
            self.runtime.sendall(struct.pack(">II", connection, len(message)) + message)

    def call(self, method: str, payload: bytes) -> None:
        request = {"service": "nri.pkg.api.v1alpha1.Runtime", "method": method, "payload": payload}
        self.send(RUNTIME_CONNECTION, self.next_call, 1, encode(REQUEST, request))
        self.next_call += 2

    def answer(self, method: str, payload: bytes) -> Message:
        if method in NOTICES.values() and os.path.exists("old"):
            return {"status": {"code": UNIMPLEMENTED}}
        asked, answered = METHODS[method]
        message = decode(asked, payload)
        if method == "StateChange":
            method = NOTICES[message.pop("event")]
        if method == "Synchronize":
            for name, known in self.synchronized.items():
                known += message.get(name, [])
            if message.get("more"):
                return {"payload": encode(answered, {"more": True})}
            message = self.synchronized
        note(method, message)
        while os.path.exists(f"hold.{method}"):
            time.sleep(0.05)
        if os.path.exists(f"fail.{method}"):
            return {"status": {"code": UNKNOWN, "message": "told to fail"}}
        prepared = Path(f"answer.{method}")
        return {"payload": encode(answered, json.loads(prepared.read_text()) if prepared.exists() else {})}

    def send_updates(self) -> None:
        asked = Path("update")
        while True:
            time.sleep(0.05)
            if asked.exists():
                updates = json.loads(asked.read_text())
                asked.unlink()
                self.call("UpdateContainers", encode(UPDATES, updates))

    def serve(self) -> None:
        frames = self.runtime.makefile("rb")
        unread = {PLUGIN_CONNECTION: b"", RUNTIME_CONNECTION: b""}
        while header := frames.read(8):
            connection, size = struct.unpack(">II", header)
            # Go's stub fails at a first frame that is larger than its buffer, and at a message over ttrpc's limit.
            assert unread[connection] or size <= 4096
            unread[connection] += frames.read(size)
            length, call = struct.unpack(">II", unread[connection][:8])
            assert length <= 4 << 20
            if len(unread[connection]) < 10 + length:
                continue
            body = unread[connection][10:]
            unread[connection] = b""
            if connection == PLUGIN_CONNECTION:
                request = decode(REQUEST, body)
                self.send(connection, call, 2, encode(RESPONSE, self.answer(request["method"], request.get("payload", b""))))
            elif call > 1:
                note("UpdateContainers", decode({1: ("failed", [UPDATE])}, decode(RESPONSE, body).get("payload", b"")))


def main() -> None:
    if "NRI_PLUGIN_SOCKET" in os.environ:
        runtime = socket.socket(fileno=int(os.environ["NRI_PLUGIN_SOCKET"]))
        index, name = os.environ["NRI_PLUGIN_IDX"], os.environ["NRI_PLUGIN_NAME"]
    else:
        runtime = socket.socket(socket.AF_UNIX)
        runtime.connect("/var/run/nri/nri.sock")
        index, name = sys.argv[1:]
    plugin = Plugin(runtime)
    plugin.call("RegisterPlugin", encode({1: ("name", str), 2: ("index", str)}, {"name": name, "index": index}))
    threading.Thread(target=plugin.send_updates, daemon=True).start()
    plugin.serve()


if __name__ == "__main__":
    main()
