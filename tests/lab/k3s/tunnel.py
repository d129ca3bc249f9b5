"""The server's end of k3s's tunnel. The API server asks for a node with CONNECT, and is led through its websocket."""

import base64
import hashlib
import itertools
import select
import socket
import ssl
import struct
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from queue import SimpleQueue

from api import api

DATA, CONNECT, ERROR, PAUSE, RESUME = 1, 2, 3, 6, 7
BINARY, CLOSE, PING, PONG = 2, 8, 9, 10
sessions: dict[str, "Session"] = {}


def varint(number: int) -> bytes:
    rest = number << 1
    groups = [rest >> shift & 0x7F for shift in range(0, max(rest.bit_length(), 1), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def take_varint(frame: bytes) -> tuple[int, bytes]:
    length = next(at for at, byte in enumerate(frame) if byte < 0x80) + 1
    return sum((byte & 0x7F) << 7 * at for at, byte in enumerate(frame[:length])) >> 1, frame[length:]


class Session:
    """One thread has the websocket and all its streams, since a TLS socket bears no second one."""

    def __init__(self, connection: ssl.SSLSocket) -> None:
        self.connection = connection
        self.ids = itertools.count(2)
        self.streams: dict[int, socket.socket] = {}
        self.paused: set[int] = set()
        self.dials: SimpleQueue[tuple[socket.socket, str]] = SimpleQueue()
        self.bell, self.bell_pull = socket.socketpair()

    def read(self, length: int) -> bytes:
        read = b""
        while len(read) < length:
            if not (more := self.connection.recv(length - len(read))):
                raise ConnectionError("the agent has gone")
            read += more
        return read

    def write(self, opcode: int, payload: bytes) -> None:
        length = bytes([len(payload)]) if len(payload) < 126 else struct.pack("!BH", 126, len(payload))
        self.connection.sendall(bytes([0x80 | opcode]) + length + payload)

    def send(self, stream: int, kind: int, payload: bytes) -> None:
        numbers = [next(self.ids), stream, kind] + ([15000] if kind in (DATA, CONNECT) else [])
        self.write(BINARY, b"".join(map(varint, numbers)) + payload)

    def receive(self) -> None:
        first, second = self.read(2)
        length = second & 0x7F
        if length > 125:
            length = int.from_bytes(self.read(2 if length == 126 else 8))
        mask = int.from_bytes((self.read(4) * (length // 4 + 1))[:length])
        payload = (int.from_bytes(self.read(length)) ^ mask).to_bytes(length)
        if first & 0xF == PING:
            return self.write(PONG, payload)
        if first & 0xF != BINARY:
            raise ConnectionError("the agent has closed the tunnel")
        _, payload = take_varint(payload)
        stream, payload = take_varint(payload)
        kind, payload = take_varint(payload)
        if kind == PAUSE:
            self.paused.add(stream)
        elif kind == RESUME:
            self.paused.discard(stream)
        elif kind == ERROR and stream in self.streams:
            print("the agent ends a stream:", payload.decode(), flush=True)
            self.streams.pop(stream).close()
        elif kind == DATA and stream in self.streams:
            try:
                self.streams[stream].sendall(take_varint(payload)[1])
            except OSError:
                self.close(stream)

    def close(self, stream: int) -> None:
        self.streams.pop(stream).close()
        self.send(stream, ERROR, b"EOF")

    def forward(self, stream: int) -> None:
        try:
            chunk = self.streams[stream].recv(32768)
        except OSError:
            chunk = b""
        self.send(stream, DATA, chunk) if chunk else self.close(stream)

    def serve(self) -> None:
        while True:
            flowing = {caller: stream for stream, caller in self.streams.items() if stream not in self.paused}
            ready = select.select([self.connection, self.bell, *flowing], [], [], 0 if self.connection.pending() else 60)[0]
            for caller in filter(flowing.__contains__, ready):
                self.forward(flowing[caller])
            if self.bell in ready and self.bell.recv(1):
                caller, address = self.dials.get()
                self.streams[stream := next(self.ids)] = caller
                self.send(stream, CONNECT, f"tcp/{address}".encode())
            if self.connection in ready or self.connection.pending():
                self.receive()


def accept(handler: BaseHTTPRequestHandler, node: str) -> None:
    digest = hashlib.sha1(handler.headers["Sec-WebSocket-Key"].encode() + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest()
    handler.send_response(101)
    for key, value in {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Accept": base64.b64encode(digest).decode()}.items():
        handler.send_header(key, value)
    handler.end_headers()
    handler.close_connection = True
    session = sessions[node] = Session(handler.connection)
    try:
        session.serve()
    finally:
        if sessions.get(node) is session:
            del sessions[node]
        for caller in session.streams.values():
            caller.close()


def serve_egress(path: Path) -> None:
    """As in k3s, a node is found by its address or name, and is asked for its own loopback address."""
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen()
    while True:
        caller, _ = listener.accept()
        host, _, port = caller.recv(4096).split()[1].decode().rpartition(":")
        nodes = api("GET", "/api/v1/nodes")["items"]
        owners = [node for node in nodes if any(one["address"] == host for one in node["status"].get("addresses", []))]
        if session := sessions.get(owners[0]["metadata"]["name"] if owners else host):
            caller.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            session.dials.put((caller, f"127.0.0.1:{port}"))
            session.bell_pull.send(b"!")
        else:
            caller.sendall(b"HTTP/1.1 502 Bad Gateway\r\n\r\n")
            caller.close()
