"""Machines inside one lab run, each with namespaces, cgroups and a disk of its own, and the LAN between them."""

import contextlib
import ctypes
import itertools
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import isolation
from isolation import sh

DISKS = Path("/var/lib/machines")
GATEWAY = {4: "10.77.0.2", 6: "fd77::2"}
CLONE_NEWNET = 0x40000000
END = "-- the command's status:"
boots = itertools.count()


@contextlib.contextmanager
def inside(pid: int) -> Iterator[None]:
    """Sockets that this thread makes meanwhile belong to the network of process `pid`."""
    def enter(namespace: int) -> None:
        if ctypes.CDLL(None, use_errno=True).setns(namespace, CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "setns")

    with open("/proc/thread-self/ns/net") as own, open(f"/proc/{pid}/ns/net") as other:
        enter(other.fileno())
        try:
            yield
        finally:
            enter(own.fileno())


def make_lan() -> None:
    """The lab's own machine is on the LAN too, as the gateway. It forwards nothing."""
    sh(f"""ip link delete eth0; ip link add lan address 02:00:00:00:00:01 up type bridge
        ip address add {GATEWAY[4]}/24 dev lan; ip address add {GATEWAY[6]}/64 dev lan nodad
        sysctl -qw net.ipv4.ip_forward=0 net.bridge.bridge-nf-call-ip{{,6}}tables=0 -e""")


class Machine:
    """Its process 1 is a shell, which runs what `run` is given."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.disk = DISKS / name
        for folder in ("lib/coracle/import", "log", "etc"):
            (self.disk / folder).mkdir(parents=True)

    def boot(self) -> None:
        self.shell = subprocess.Popen(
            ["unshare", "--pid", "--mount", "--net", "--uts", "--ipc", "--mount-proc", "--kill-child",
             "--propagation=private", sys.executable, __file__, self.name, str(next(boots))],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
        self.pid = self.shell.pid
        self.run("ip link set lo up")

    def power_off(self) -> None:
        self.run("ip link delete eth0")
        self.shell.kill()
        self.shell.communicate()

    def plug_into_lan(self, number: int) -> None:
        """Gives it 10.77.0.NUMBER and fd77::NUMBER."""
        sh(f"ip link add to-{self.name} master lan up type veth peer name eth0 netns {self.pid}; ip neighbour flush dev lan")
        self.run(f"ip link set eth0 address 02:00:00:00:01:{number} up")
        self.set_address(number)

    def set_address(self, number: int) -> None:
        self.addresses = {4: f"10.77.0.{number}", 6: f"fd77::{number}"}
        self.run(f"""ip address flush dev eth0 scope global
            ip address add {self.addresses[4]}/24 dev eth0; ip address add {self.addresses[6]}/64 dev eth0 nodad
            ip route replace default via {GATEWAY[4]}; ip -6 route replace default via {GATEWAY[6]}""")

    def plug_into_router(self, router: "Machine") -> None:
        """Gives it private addresses, behind a NAT that changes ports and lets nothing in unasked."""
        self.addresses = {4: "192.168.1.2", 6: "fd68::2"}
        sh(f"ip link add home netns {router.pid} type veth peer name eth0 netns {self.pid}")
        router.run("""ip link set home up; ip address add 192.168.1.1/24 dev home; ip address add fd68::1/64 dev home nodad
            sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1
            nft 'table inet home {
              chain outgoing { type nat hook postrouting priority 100; oifname eth0 masquerade random; }
              chain incoming { type filter hook forward priority 0; iifname eth0 ct state new drop; }
            }'""")
        self.run("""ip link set eth0 up; ip address add 192.168.1.2/24 dev eth0; ip address add fd68::2/64 dev eth0 nodad
            ip route add default via 192.168.1.1; ip -6 route add default via fd68::1""")

    def run(self, script: str) -> str:
        assert self.shell.stdin and self.shell.stdout
        self.shell.stdin.write(f'(set -e\n{script}\n) </dev/null 2>&1; printf "\\n%s\\n" "{END}$?"\n')
        lines = []
        while not (line := self.shell.stdout.readline()).startswith(END):
            assert line, f"machine {self.name} is down"
            lines.append(line)
        output = "".join(lines).strip()
        if line != f"{END}0\n":
            raise RuntimeError(f"on {self.name}, `{script}` failed: {output}")
        return output


def become_machine(name: str, boot: str) -> None:
    isolation.private_cgroups(f"../machine-{name}-{boot}")
    sh(f"""hostname {name}; mount -t tmpfs tmpfs /run; mkdir -p /etc/coracle
        cat /proc/sys/kernel/random/uuid >/run/boot-id; mount --bind /run/boot-id /proc/sys/kernel/random/boot_id
        cd {DISKS / name}; mount --bind etc /etc/coracle; mount --bind log /var/log; mount --bind lib /var/lib
        mount --make-rshared /""")
    os.execvp("bash", ["bash"])


if __name__ == "__main__":
    become_machine(*sys.argv[1:])
