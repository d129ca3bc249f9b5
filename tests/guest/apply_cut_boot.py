"""One boot of apply-cuts, inside the guest: checks what the last cut left, then applies versions until the next.

Its argument is JSON, and so is each line that it prints. It syncs nothing, since that would sync the node's files too.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import time

import box

ORDERS = json.loads(sys.argv[1])
JOURNAL = "/var/lib/coracle/apps/journal.json"
MAPS = 30


def say(word: str, detail: object = None) -> None:
    print(json.dumps([word, detail]), flush=True)


def application(version: int) -> str:
    """Each object carries the version. The pods serve it, beside that of their ConfigMap and the claim's first note."""
    def named(api: str, kind: str, name: str, **fields: object) -> dict:
        return {"apiVersion": api, "kind": kind, "metadata": {"name": name, "labels": {"version": str(version)}}, **fields}

    def template(name: str, script: str, container: dict, **spec: object) -> dict:
        pod = box.pod(name, "localhost/coracle-busybox:1", script, container, **spec)
        return {"metadata": {"labels": {"app": name}}, "spec": pod["spec"]}

    def server(kind: str, name: str, script: str, volumes: list[dict], **spec: object) -> list[dict]:
        serve = f"{script} >/tmp/index.html; trap 'exit 0' TERM; httpd -f -p 8080 -h /tmp & wait"
        probe = {"readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1, "timeoutSeconds": 10}}
        return [named("apps/v1", kind, name, spec={"selector": {"matchLabels": {"app": name}}, **spec,
                                                   "template": template(name, serve, probe, volumes=volumes)}),
                named("v1", "Service", name, spec={"selector": {"app": name}, "ports": [{"port": 8080}]})]

    note = f"[ -e /data/note ] || echo {version} | dd of=/data/note conv=fsync; echo {version} $(cat /data/note)"
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": [
        *(named("v1", "ConfigMap", f"map-{n}", data={"version": str(version)}) for n in range(MAPS)),
        named("v1", "PersistentVolumeClaim", "data", spec={"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}}),
        named("batch/v1", "Job", "once", spec={"template": template("once", "touch /work/once", {}, restartPolicy="Never")}),
        *server("Deployment", "front", f"echo {version} $(cat /map/version)", [{"name": "map", "configMap": {"name": "map-0"}}], replicas=2),
        *server("StatefulSet", "store", note, [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}])]})


def coracle(*arguments: str, given: str = "") -> str:
    done = subprocess.run([ORDERS["binary"], *arguments], input=given, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"FAIL coracle {' '.join(arguments)}: {done.stderr}")
    return done.stdout


def page(address: str) -> str:
    try:
        with socket.create_connection((address, 8080), 10) as server:
            server.sendall(b"GET / HTTP/1.0\r\n\r\n")
            return server.makefile().read().partition("\n\n")[2].strip()
    except OSError as error:
        return str(error)


def check() -> int:
    """With no help, the node comes to serve one version, which is not older than the last that it called stored."""
    objects = json.loads(coracle("get", "configmaps,pvc,jobs,deployments,statefulsets,services", "-o", "json"))["items"]
    versions = [int(each["metadata"]["labels"]["version"]) for each in objects]
    version = versions[0] if versions else 0
    if versions != [version] * (MAPS + 6) or version not in (ORDERS["stored"], ORDERS["begun"]):
        sys.exit(f"FAIL the objects have the versions {versions}")
    coracle("rollout", "status", "deployment/front", "statefulset/store", "job/once", "--timeout=5m")
    addresses = [each["spec"]["clusterIP"] for each in objects if each["kind"] == "Service"]
    if addresses != ORDERS.get("addresses", addresses):
        sys.exit(f"FAIL the Services' addresses are now {addresses}")
    say("addresses", addresses)
    box.expect("there were to be four pods", lambda: len(found := box.statuses()) != 4 and found)
    want = [f"{version} {version}", f"{version} 1"]
    box.expect(f"the Services were to serve {want}", lambda: (found := [page(it) for it in addresses]) != want and found)
    return version


def update(version: int) -> None:
    """The phase of an apply lasts from the first sight of its journal until that is gone."""
    say("begun", version)
    with open("/run/next.json", "w") as file:
        file.write(application(version))
    apply = subprocess.Popen([ORDERS["binary"], "apply", "--wait=false", "-f", "/run/next.json"], stdout=subprocess.DEVNULL)
    if ORDERS["amid"] == "an apply":
        def is_storing() -> bool:
            return os.path.exists(f"{JOURNAL}.new") or os.path.exists(JOURNAL)

        box.expect("the apply was to begin", lambda: not is_storing() and apply.poll() is None, pause=0.001)
        say("phase")
        box.expect("the apply was to end", is_storing, pause=0.001)
        say("phase over")
    if apply.wait():
        sys.exit("FAIL the apply")
    say("stored", version)
    if ORDERS["amid"] == "a rollout":
        say("phase")
        coracle("rollout", "status", "deployment/front", "statefulset/store", "--timeout=5m")
        say("phase over")


def main() -> None:
    box.enter_guest()
    shutil.rmtree("/etc/cni/net.d", ignore_errors=True)
    subprocess.run(["/bin/busybox", "ip", "route", "add", "default", "dev", "lo"], check=True)
    with open("/proc/sys/vm/dirty_expire_centisecs", "w") as expiry, open("/proc/sys/vm/dirty_writeback_centisecs", "w") as pace:
        expiry.write(str(ORDERS["expiry"]))
        pace.write(str(min(ORDERS["expiry"], 500)))
    left = ", from its journal" if os.path.exists(JOURNAL) else ""
    is_first = not ORDERS["begun"]
    if is_first:
        coracle("images", "import", ORDERS["image"])
    box.start(ORDERS["binary"])
    box.expect("the node was to start", lambda: not os.path.exists("/run/coracle/node.sock") and "no socket")
    if is_first:
        coracle("apply", "-f", "-", "--timeout=5m", given=application(1))
        ORDERS["stored"] = 1
    version = check()
    box.expect("the Job was to run at the first boot alone", lambda: os.path.exists("/run/work/once") != is_first, seconds=0)
    say("stored", version)
    say("found", f"version {version} is whole{left}")
    if ORDERS["amid"]:
        for step in (1, 2):
            update(version + step)
        time.sleep(600)


try:
    main()
except BaseException:
    print(box.read(box.LOG)[-6000:], file=sys.stderr)
    raise
