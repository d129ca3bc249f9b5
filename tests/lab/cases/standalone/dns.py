"""`serve ADDRESS ANSWER`: a host's resolver that gives every name one address. `ask NAME TYPE [tcp|patiently]`: a pod's question."""

import os
import socket
import struct
import sys
import threading

SERVER = ("169.254.87.53", 53)
IP_PKTINFO = 8
TYPES = {"A": 1, "CNAME": 5, "PTR": 12, "AAAA": 28, "SRV": 33}


def read_name(message: bytes, at: int) -> tuple[str, int]:
    labels = []
    while 0 < message[at] < 64:
        labels.append(message[at + 1:at + 1 + message[at]].decode())
        at += 1 + message[at]
    return ".".join(labels), at + (2 if message[at] else 1)


def serve(address: str, answer: str) -> None:
    def reply(question: bytes) -> bytes:
        asked = question[12:read_name(question, 12)[1] + 4]
        record = b"\xc0\x0c" + struct.pack("!HHIH", 1, 1, 60, 4) + socket.inet_aton(answer)
        if b"\x07example\x04test" not in asked:
            return question[:2] + struct.pack("!5H", 0x8183, 1, 0, 0, 0) + asked
        return question[:2] + struct.pack("!5H", 0x8180, 1, 1, 0, 0) + asked + record

    def serve_tcp() -> None:
        while True:
            with tcp.accept()[0] as client:
                message = reply(client.recv(4096)[2:])
                client.sendall(struct.pack("!H", len(message)) + message)

    udp = socket.socket(type=socket.SOCK_DGRAM)
    tcp = socket.socket()
    for own in (udp, tcp):
        own.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        own.bind((address, 53))
    tcp.listen()
    # The answer comes from the address that was asked.
    udp.setsockopt(socket.IPPROTO_IP, IP_PKTINFO, 1)
    if os.fork():
        return
    os.closerange(1, 3)
    threading.Thread(target=serve_tcp, daemon=True).start()
    while True:
        question, arrival, _, client = udp.recvmsg(4096, 64)
        udp.sendmsg([reply(question)], arrival, 0, client)


def ask(name: str, kind: str, how: str = "") -> str:
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    question = struct.pack("!6H", 7, 0x0100, 1, 0, 0, 0) + labels + struct.pack("!BHH", 0, TYPES[kind], 1)
    with socket.socket(type=socket.SOCK_STREAM if how == "tcp" else socket.SOCK_DGRAM) as server:
        server.settimeout((20 if how == "patiently" else 2) * int(os.environ.get("LAB_SLOW", "1")))
        try:
            server.connect(SERVER)
            server.send(struct.pack("!H", len(question)) + question if how == "tcp" else question)
            message = server.recv(4096)[2 if how == "tcp" else 0:]
        except TimeoutError:
            return "no answer"
    at = len(question)
    shown = []
    for _ in range(message[7]):
        at = read_name(message, at)[1] + 10
        number, _, _, length = struct.unpack("!HHIH", message[at - 10:at])
        shown.append(next(text for text, known in TYPES.items() if known == number))
        if number == TYPES["A"]:
            shown.append(socket.inet_ntoa(message[at:at + length]))
        elif number == TYPES["SRV"]:
            shown.append(f"{int.from_bytes(message[at + 4:at + 6])} {read_name(message, at + 6)[0]}")
        else:
            shown.append(read_name(message, at)[0])
        at += length
    return " ".join(shown) or {0: "no record", 3: "no such name"}.get(message[3] & 15, "failure")


if sys.argv[1] == "serve":
    serve(*sys.argv[2:])
else:
    print(ask(*sys.argv[2:]))
