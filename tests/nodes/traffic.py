"""Servers and clients. They are this process's sockets in a pod's network, so that no program starts for a call."""

import contextlib
import os
import socket
import sys
import threading
import time

from machines import inside

PORT = 8080
SLOW = float(os.environ.get("LAB_SLOW", 1))
KINDS = {"TCP": (socket.SOCK_STREAM, 0), "UDP": (socket.SOCK_DGRAM, 0), "SCTP": (socket.SOCK_STREAM, socket.IPPROTO_SCTP)}
IP_MTU_DISCOVER, IPV6_MTU_DISCOVER, PMTUDISC_DO = 10, 23, 2


def serve(pid: int, name: str, protocol: str) -> None:
    """Answers with `name` and the caller's address. On a stream it then sends back whatever comes."""
    with inside(pid):
        server = socket.socket(socket.AF_INET6, *KINDS[protocol])
    server.bind(("::", PORT))

    def greeting(caller: tuple) -> bytes:
        return f"{name} {caller[0].removeprefix('::ffff:')}".encode()

    def echo(connection: socket.socket, caller: tuple) -> None:
        with connection, contextlib.suppress(OSError):
            connection.sendall(greeting(caller))
            while data := connection.recv(1 << 16):
                connection.sendall(data)

    def answer() -> None:
        while protocol == "UDP":
            caller = server.recvfrom(1 << 16)[1]
            with contextlib.suppress(OSError):
                server.sendto(greeting(caller), caller)
        while True:
            threading.Thread(target=echo, args=server.accept(), daemon=True).start()

    if protocol != "UDP":
        server.listen()
    threading.Thread(target=answer, daemon=True).start()


def client(pid: int, address: str, protocol: str = "TCP") -> socket.socket:
    with inside(pid):
        made = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, *KINDS[protocol])
    made.settimeout(0.5 * SLOW)
    return made


def ask(pid: int, address: str, port: int = PORT, protocol: str = "TCP", packet_bytes: int = 100) -> str:
    """The server's name and the address that it saw, or "nobody". A UDP packet must arrive in one piece."""
    with client(pid, address, protocol) as caller:
        try:
            caller.connect((address, port))
            if protocol == "UDP":
                is_v6 = ":" in address
                caller.setsockopt(*((socket.IPPROTO_IPV6, IPV6_MTU_DISCOVER) if is_v6 else (0, IP_MTU_DISCOVER)), PMTUDISC_DO)
                caller.send(bytes(packet_bytes - (48 if is_v6 else 28)))
            return caller.recv(200).decode()
        except OSError:
            return "nobody"


class Stream:
    """One TCP connection that stays open."""

    def __init__(self, pid: int, address: str, port: int = PORT) -> None:
        self.socket = client(pid, address)
        self.socket.settimeout(20 * SLOW)
        self.socket.connect((address, port))
        self.socket.recv(200)

    def echo(self, size: int = 50_000) -> float:
        """Returns the seconds that it took to send that many bytes and to get them back."""
        start = time.monotonic()
        self.socket.sendall(bytes(size))
        while size:
            size -= len(self.socket.recv(size)) or sys.exit("FAIL: a connection was closed")
        return time.monotonic() - start
