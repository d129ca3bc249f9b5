"""The CPU that probes, scrapes and exec probes take whichever node makes them.

A node starts the benchmark's servers and is then stopped, so the containers are real and the work is bare system calls.
The same calls on nothing show the interpreter's share, which is subtracted. The work keeps the benchmark's pace, since
a tight loop would find the caches warm.
"""

import contextlib
import ctypes
import os
import resource
import socket
import struct
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import box
import cluster
import report
from isolation import CGROUPS
from workload import address_of, cpu_ms, create_server, ready_at, start_warm_node, timed

PROBE_PERIOD_S = 10
SCRAPE_PERIOD_S = 15
EXECS_PER_S = 10
REQUEST = b"GET /name HTTP/1.1\r\nHost: pod\r\nConnection: close\r\n\r\n"
# The counters, by controller; '' is v2. A node knows the limits without reading them.
COUNTERS = {"cpu": ["cpu.stat"], "cpuacct": ["cpuacct.usage"], "pids": ["pids.current"],
            "memory": ["memory.stat", "memory.usage_in_bytes"],
            "blkio": ["blkio.throttle.io_serviced", "blkio.throttle.io_service_bytes"],
            "": ["cpu.stat", "memory.stat", "memory.current", "memory.swap.current", "io.stat", "pids.current"]}
NAMESPACES = ("ipc", "uts", "net", "pid", "cgroup", "mnt")
PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT, PTRACE_SECCOMP_GET_FILTER = 17, 0x4206, 0x4207, 0x420c
PR_SET_SECCOMP, SECCOMP_MODE_FILTER = 22, 2
INSTRUCTION_BYTES, MOST_INSTRUCTIONS = 8, 4096
libc = ctypes.CDLL(None, use_errno=True)
libc.ptrace.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p]


def checked(what: str, result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")
    return result


def own_ms(act: Callable[[], object]) -> float:
    began = time.thread_time()
    act()
    return 1000 * (time.thread_time() - began)


def paced(count: int, period_s: float) -> Iterator[int]:
    """Yields twice in each period: an even number for the work, and an odd one for the same calls on nothing."""
    began = time.monotonic()
    for step in range(2 * count):
        time.sleep(max(0, began + step * period_s / 2 - time.monotonic()))
        yield step


def kernel_ms(work: Callable[[int], object], nothing: Callable[[], object], count: int, period_s: float) -> float:
    """The mean CPU of `work` in this thread, without the interpreter's."""
    return sum(-own_ms(nothing) if step % 2 else own_ms(partial(work, step // 2)) for step in paced(count, period_s)) / count


def drain(descriptor: int, request: bytes = b"") -> bytes:
    if request:
        os.write(descriptor, request)
    answer = b""
    while part := os.read(descriptor, 1 << 14):
        answer += part
    os.close(descriptor)
    return answer


def probes(addresses: list[str], seconds: int) -> tuple[float, float]:
    """Millicores of the servers, and of the caller's side of the connections."""
    def probe(number: int) -> None:
        address = addresses[number % len(addresses)]
        connection = socket.SocketType()
        connection.connect((address, 8080))
        if not drain(connection.detach(), REQUEST).startswith(b"HTTP/1.1 200"):
            sys.exit(f"floor: {address} fails its probe")

    # Neighbours are found, and pages touched, only once.
    for number in range(len(addresses)):
        probe(number)
    time.sleep(1)
    per_s = len(addresses) / PROBE_PERIOD_S
    count = max(1, round(seconds * per_s))
    before = cpu_ms()
    caller = kernel_ms(probe, lambda: drain(os.open(os.devnull, os.O_RDWR), REQUEST), count, 1 / per_s)
    return (cpu_ms() - before) / count * per_s, caller * per_s


def cgroups_of(pid: int) -> dict[str, Path]:
    """By controller. Beside v1 controllers, the v2 hierarchy counts for nothing that a scrape shows."""
    entries = [line.split(":", 2)[1:] for line in box.read(f"/proc/{pid}/cgroup").splitlines()]
    return {controller: CGROUPS / controllers / path.lstrip("/") for controllers, path in entries
            for controller in controllers.split(",") if "=" not in controller and (controller or len(entries) == 1)}


def scrapes(pids: list[int], seconds: int) -> float:
    """Millicores to read once, for all three scrapes, each pod's and container's counters and each pod's interfaces."""
    counters = [folder / name for pid in pids for controller, container in cgroups_of(pid).items()
                for folder in (container, container.parent) for name in COUNTERS.get(controller, [])]
    files = [*(str(path) for path in counters if path.exists()), *(f"/proc/{pid}/net/dev" for pid in pids)]

    def read(paths: list[str]) -> None:
        for path in paths:
            descriptor = os.open(path, os.O_RDONLY)
            os.read(descriptor, 1 << 14)
            os.close(descriptor)

    read(files)
    return kernel_ms(lambda _: read(files), partial(read, [os.devnull] * len(files)), max(1, seconds // 2), 2) / SCRAPE_PERIOD_S


def seccomp_filter(pid: int) -> bytes:
    program = ctypes.create_string_buffer(INSTRUCTION_BYTES * MOST_INSTRUCTIONS)
    checked("ptrace", libc.ptrace(PTRACE_SEIZE, pid, None, None))
    checked("ptrace", libc.ptrace(PTRACE_INTERRUPT, pid, None, None))
    os.waitpid(pid, 0)
    length = checked("reading the container's seccomp filter", libc.ptrace(PTRACE_SECCOMP_GET_FILTER, pid, None, program))
    checked("ptrace", libc.ptrace(PTRACE_DETACH, pid, None, None))
    return program.raw[:INSTRUCTION_BYTES * length]


def enter(pid: int, instructions: bytes) -> float:
    """Joins the cgroups and namespaces of `pid` and loads the filter. Returns the kernel's milliseconds for that."""
    lists = (folder / ("tasks" if controller else "cgroup.procs") for controller, folder in cgroups_of(pid).items())
    groups = [os.open(path, os.O_WRONLY) for path in set(lists)]
    namespaces = [os.open(f"/proc/{pid}/ns/{name}", os.O_RDONLY) for name in NAMESPACES]
    held = ctypes.create_string_buffer(instructions)
    program = struct.pack("HP", len(instructions) // INSTRUCTION_BYTES, ctypes.addressof(held))
    results: list[int] = []

    def calls(groups: list[int], namespaces: list[int], program: bytes | None) -> None:
        results[:] = [*(libc.write(group, b"0", 1) for group in groups), *(libc.setns(one, 0) for one in namespaces),
                      libc.prctl(PR_SET_SECCOMP, ctypes.c_ulong(SECCOMP_MODE_FILTER), program)]

    nothing = partial(calls, [-1] * len(groups), [-1] * len(namespaces), None)
    # The first run after a fork copies the interpreter's pages.
    interpreter = min(own_ms(nothing), own_ms(nothing))
    spent = own_ms(partial(calls, groups, namespaces, program))
    checked("entering the container", min(results))
    return spent - interpreter


def in_child(act: Callable[[], float]) -> float:
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(writer, str(act()).encode())
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.close(writer)
    answer = drain(reader)
    os.waitpid(child, 0)
    return float(answer) if answer else sys.exit("floor: a measurement failed")


def execs(pid: int, seconds: int) -> tuple[float, float]:
    """Millicores to run `true` from a process that is in the container already, and to enter it anew for each run."""
    instructions = seccomp_filter(pid)
    count = seconds * EXECS_PER_S

    def run_true(_: int) -> None:
        # It shares this process's memory until the exec, so the interpreter's size costs nothing.
        if os.waitpid(os.posix_spawn("/bin/true", ["true"], {}), 0)[1]:
            sys.exit("floor: `true` failed")

    def nothing() -> None:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)

    def from_inside() -> float:
        enter(pid, instructions)
        parent = kernel_ms(run_true, nothing, count, 1 / EXECS_PER_S)
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return parent + 1000 * (children.ru_utime + children.ru_stime) / count

    running = in_child(from_inside)
    entering = sum(in_child(partial(enter, pid, instructions)) for step in paced(count, 1 / EXECS_PER_S) if step % 2 == 0)
    return running * EXECS_PER_S, entering / count * EXECS_PER_S


def listeners() -> list[int]:
    return [pid for pid, name in box.processes().items() if name == "httpd"]


def measure(pods: int, seconds: int) -> None:
    names = [f"server-{n}" for n in range(pods)]
    start_warm_node()
    timed(create_server, names, ready_at)
    addresses = [address_of(name) for name in names]
    cluster.stop_node()
    cluster.wait("the servers", lambda: len(listeners()) == pods)
    pids = listeners()
    servers, caller = probes(addresses, seconds)
    files = scrapes(pids, seconds)
    running, entering = execs(pids[0], seconds)
    figures = {f"{pods} servers answer their probes": servers,
               "The node's side of those connections": caller,
               "The kernel gives the scrapes' counters": files,
               f"Floor: {pods} servers in use": servers + caller + files,
               "Ten runs of `true` a second, from inside the container": running,
               "Joining its cgroups and namespaces and loading its filter, each time": entering,
               "Floor: ten exec probes a second that each enter the container": running + entering}
    report.table(["CPU with no node", "Millicores"], [report.Row(label, [figure]) for label, figure in figures.items()])
