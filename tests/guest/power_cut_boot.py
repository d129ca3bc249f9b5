"""One boot of power-cuts, inside the guest: checks what the last cut left, then works until the next.

Its argument is JSON, and so is each line that it prints. It syncs nothing once the node has started, since that would
sync the node's files too: the manifests are in memory, and the host remembers what was begun and done.
"""

import json
import os
import shutil
import subprocess
import sys
import time
import zlib

import box

ORDERS = json.loads(sys.argv[1])
STORE, IMPORT = "/var/lib/coracle/images", "/run/import"
BASE = "example.test/busybox:1"
IDLE = "trap 'exit 0' TERM; sleep 86400 & wait"
# Made when first needed, and then kept whatever pods there are.
FIXTURES = {"link cni0", "file /var/lib/cni/networks", "file /var/lib/cni/networks/lab", "file /var/lib/cni/networks/lab/lock",
            "file /var/lib/cni/networks/lab/last_reserved_ip.0", "file /var/lib/coracle/images/layer.damaged"}
SETTINGS = [{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "colour"}, "data": {"value": "green"}},
            {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "word"}, "stringData": {"value": "tulip"}}]
wanted: dict[str, dict] = {}


def say(*message: object) -> None:
    print(json.dumps(message), flush=True)


def want(*pods: dict, without: tuple[str, ...] = ()) -> None:
    wanted.update({pod["metadata"]["name"]: pod for pod in pods})
    for name in without:
        del wanted[name]
    box.want([*SETTINGS, *wanted.values()])


def coracle(*arguments: str) -> None:
    subprocess.run([ORDERS["binary"], *arguments], check=True, stdout=subprocess.DEVNULL)


def image(item: str) -> str:
    return f"localhost:5000/{item}:1"


def stored() -> set[str]:
    index = json.loads(box.read(f"{STORE}/index.json"))["data"]
    return {tag for each in index["images"] for tag in each["tags"]}


def await_output(name: str, text: str) -> None:
    box.expect(f"pod {name} was to print {text!r}",
               lambda: (found := box.read(f"/run/work/{name}").strip()) != text and repr(found), pause=0.05)


def witnesses(number: int) -> list[dict]:
    """A pod that syncs a note to its volume on its first run, and one that is to run once."""
    note = f"[ -e /work/second-boot ] || echo kept | dd of=/data/note conv=fsync; cat /data/note >/work/steady-{number}"
    return [box.pod(f"steady-{number}", BASE, f"{note}; {IDLE}", volumes=[{"name": "data", "emptyDir": {}}]),
            box.pod(f"once-{number}", BASE, f"echo ran >/work/once-{number}", restartPolicy="Never", hostNetwork=True)]


def server(item: str) -> dict:
    volumes = [{"name": "colour", "configMap": {"name": "colour"}}, {"name": "word", "secret": {"secretName": "word"}},
               {"name": "scratch", "emptyDir": {}}]
    return box.pod(item, BASE, f"echo up; cat /colour/value /word/value | tee /scratch/copy >/work/{item}; {IDLE}",
                   volumes=volumes)


def user(item: str, policy: str) -> dict:
    return box.pod(item, image(item), f"cat /note >/work/{item}; {IDLE}", {"imagePullPolicy": policy}, hostNetwork=True)


def offer(item: str) -> None:
    os.symlink(f"{ORDERS['stock']}/{item}.tar", f"{IMPORT}/.{item}")
    os.rename(f"{IMPORT}/.{item}", f"{IMPORT}/{item}.tar")


def await_import(item: str) -> None:
    box.expect(f"the import of {item}", lambda: f"{item}.tar" not in box.read(box.LOG) and "not logged", pause=0.05)


def half_layers() -> list[str]:
    """The layers that have a record, and so count as whole, but differ from what the image holds."""
    with open(f"{ORDERS['stock']}/layers.json") as file:
        sums = json.load(file)
    halves = []
    for diff_id in os.listdir(f"{STORE}/layers"):
        folder = f"{STORE}/l/{json.loads(box.read(f'{STORE}/layers/{diff_id}'))['data']['folder']}"
        for name, crc in sums[diff_id].items() if os.path.isdir(folder) else ():
            try:
                with open(f"{folder}/{name}", "rb") as member:
                    whole = zlib.crc32(member.read()) == crc
            except FileNotFoundError:
                whole = False
            if not whole:
                halves.append(f"{folder}/{name}")
    return halves


def holdings() -> list[str]:
    """With the one name that is drawn by lot made the same."""
    found = (item for item in box.holdings() if item not in FIXTURES)
    return [f"file {STORE}/l/FOLDER" if item.startswith(f"file {STORE}/l/") else item for item in found]


def clear() -> None:
    want(without=tuple(wanted))
    box.expect("the pods were to go", box.statuses)
    for archive in os.listdir(IMPORT):
        os.remove(f"{IMPORT}/{archive}")
    if extra := stored() - {BASE}:
        coracle("images", "remove", *extra)


def start_node() -> None:
    want()
    box.start(ORDERS["binary"])
    box.expect("the node was to start", lambda: not os.path.exists("/run/coracle/node.sock") and "no socket")


def first_boot() -> None:
    coracle("images", "import", f"{ORDERS['stock']}/base.tar")
    start_node()
    want(server("first"))
    await_output("first", "greentulip")
    clear()
    box.expect("the first pod was to leave no file", lambda: [path for path in box.files() if "/trash/" in path])
    say("baseline", holdings())


def recover(number: int, kind: str, begun: list[str], done: list[str]) -> None:
    """What was asked for before the cut is still asked for, and the node has to get there by itself."""
    open("/run/work/second-boot", "w").close()
    want(*witnesses(number))
    start_node()
    box.expect("half layers count as whole", half_layers, seconds=0)
    if kind in ("pull", "import"):
        box.expect("images are lost", lambda: {image(item) for item in done} - stored(), seconds=0)
    if kind == "remove":
        box.expect("removed images are back", lambda: {image(item) for item in done} & stored(), seconds=0)
    last = begun[-1]
    if kind == "import":
        offer(last)
        await_import(last)
    if kind in ("pull", "import"):
        want(user(last, "IfNotPresent" if kind == "pull" else "Never"))
        await_output(last, last)
        box.expect("half layers count as whole", half_layers, seconds=0)
    await_output(f"steady-{number}", "kept")
    box.expect("the finished pod was to stay so", lambda: box.not_in_phase("Succeeded", [f"once-{number}"]))
    box.expect("the finished pod ran again", lambda: box.read(f"/run/work/once-{number}"), seconds=0)
    for name in wanted:
        if name.startswith("start"):
            await_output(name, "greentulip")
    clear()
    box.expect("leaked", lambda: box.surplus(holdings(), ORDERS["baseline"]), seconds=40, pause=0.5)
    os.remove("/run/work/second-boot")
    say("recovered")


def carry_out(kind: str, item: str) -> None:
    if kind == "pull":
        want(user(item, "IfNotPresent"))
        await_output(item, item)
    elif kind == "import":
        offer(item)
        await_import(item)
    elif kind == "start":
        want(server(item))
        await_output(item, "greentulip")
    elif kind == "delete":
        want(without=(item,))
        box.expect(f"pod {item} was to go", lambda: [name for name in os.listdir("/var/log/pods") if item in name], pause=0.02)
    else:
        coracle("images", "remove", image(item))


def work(number: int, kind: str, items: list[str]) -> None:
    servers = [server(item) for item in items if kind == "delete"]
    want(*witnesses(number), *servers)
    if kind == "remove":
        coracle("images", "import", *(f"{ORDERS['stock']}/{item}.tar" for item in items))
    await_output(f"steady-{number}", "kept")
    box.expect("a pod was to finish", lambda: box.not_in_phase("Succeeded", [f"once-{number}"]))
    box.expect("pods were to run", lambda: box.not_in_phase("Running", [pod["metadata"]["name"] for pod in servers]))
    for item in items:
        say("begun", item)
        carry_out(kind, item)
        say("done", item)
    time.sleep(600)


def main() -> None:
    box.enter_guest()
    os.mkdir(IMPORT)
    box.write("/etc/coracle/config.yaml", {"images": {"importFolder": IMPORT}})
    shutil.rmtree("/etc/cni/net.d", ignore_errors=True)
    if ORDERS["cni"]:
        box.write("/etc/cni/net.d/10-lab.conf", {"cniVersion": "1.0.0", "name": "lab", "type": "bridge", "isGateway": True,
                                                 "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}})
    with open("/proc/sys/vm/dirty_expire_centisecs", "w") as expiry, open("/proc/sys/vm/dirty_writeback_centisecs", "w") as pace:
        expiry.write(str(ORDERS["expiry"]))
        pace.write(str(min(ORDERS["expiry"], 500)))
    subprocess.Popen(["/bin/busybox", "httpd", "-f", "-p", "127.0.0.1:5000", "-h", ORDERS["stock"]])
    if last := ORDERS["last"]:
        want(*(server(item) for item in last["begun"] if last["kind"] == "start"))
        recover(**last)
    else:
        first_boot()
    if ORDERS["next"]:
        work(**ORDERS["next"])


try:
    main()
except BaseException:
    print(box.read(box.LOG)[-6000:], file=sys.stderr)
    raise
