"""A DRA node plugin named cards.lab.test. For each claim it writes a CDI spec with a device for each of two requests.

If the file `cards` exists at its start, the driver reports from it: one `DEVICE HEALTH MESSAGE` a line, with 1 for healthy.
"""

import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from wire import Message, Schema, Service, register

CLAIMS: Schema = {1: ("claims", [{1: ("namespace", str), 2: ("uid", str), 3: ("name", str)}])}
DEVICE: Schema = {1: ("requests", [str]), 2: ("pool", str), 3: ("device", str), 4: ("cdi", [str])}
REQUESTS = ("left", "right")
plugin = Service("k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin")


def spec_file(claim: Message) -> Path:
    return Path(f"/var/run/cdi/{claim['uid']}.json")


@plugin.unary("NodePrepareResources", CLAIMS, {1: ("claims", [{1: ("uid", str), 2: ("result", {1: ("devices", [DEVICE])})}])})
def prepare(request: Message) -> Message:
    def one(claim: Message) -> Message:
        names = {side: f"{claim['name']}-{side}" for side in REQUESTS}
        devices = [{"name": name, "containerEdits": {"env": [f"CARD_{side}=yes"]}} for side, name in names.items()]
        spec_file(claim).parent.mkdir(exist_ok=True)
        spec_file(claim).write_text(json.dumps({"cdiVersion": "0.6.0", "kind": "lab.test/card", "devices": devices}))
        return {"devices": [{"requests": [side], "pool": "box", "device": f"card-{side}", "cdi": [f"lab.test/card={name}"]}
                            for side, name in names.items()]}

    return {"claims": [{"uid": claim["uid"], "result": one(claim)} for claim in request["claims"]]}


@plugin.unary("NodeUnprepareResources", CLAIMS, {1: ("claims", [{1: ("uid", str), 2: ("result", {})}])})
def unprepare(request: Message) -> Message:
    for claim in request["claims"]:
        spec_file(claim).unlink(missing_ok=True)
    return {"claims": [{"uid": claim["uid"], "result": {}} for claim in request["claims"]]}


health = Service("v1alpha1.DRAResourceHealth")


@health.stream("NodeWatchResources", {1: ("devices", [{1: ("id", {1: ("pool", str), 2: ("name", str)}), 2: ("health", int),
                                                       5: ("message", str)}])})
def watch_health(is_active: Callable[[], bool]) -> Iterator[Message]:
    while is_active():
        lines = [line.split() for line in Path("cards").read_text().splitlines()]
        yield {"devices": [{"id": {"pool": "box", "name": name}, "health": int(state), "message": " ".join(words)}
                           for name, state, *words in lines]}
        time.sleep(0.5)


register("DRAPlugin", "cards.lab.test", "v1.DRAPlugin", plugin, *[health] if Path("cards").exists() else [])
