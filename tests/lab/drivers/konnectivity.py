"""Stands in for Konnectivity's proxy-server with --mode=http-connect and the strategy destHost, and takes its flags."""

import argparse
import contextlib
import itertools
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from urllib.parse import parse_qsl

import grpc
from wire import Message, Schema, decode, encode

CLOSE_REQ, DATA = 2, 4
PACKET: Schema = {
    1: ("type", int),
    2: ("dial_request", {1: ("protocol", str), 2: ("address", str), 3: ("random", int)}),
    3: ("dial_response", {1: ("error", str), 2: ("id", int), 3: ("random", int)}),
    4: ("data", {1: ("id", int), 3: ("bytes", bytes)}),
    5: ("close_request", {1: ("id", int)}),
    6: ("close_response", {1: ("error", str), 2: ("id", int)}),
}
numbers = itertools.count(1)
agents: dict[str, "Agent"] = {}


class Agent:
    def __init__(self) -> None:
        self.outbox: SimpleQueue[Message | None] = SimpleQueue()
        self.dialing: dict[int, socket.socket] = {}
        self.streams: dict[int, socket.socket] = {}

    def read_agent(self, packets: Iterator[bytes]) -> None:
        with contextlib.suppress(grpc.RpcError):
            for packet in packets:
                with contextlib.suppress(OSError, KeyError):
                    self.take(decode(PACKET, packet))
        self.outbox.put(None)

    def take(self, packet: Message) -> None:
        if answer := packet.get("dial_response"):
            caller = self.dialing.pop(answer["random"])
            if "error" in answer:
                return caller.close()
            self.streams[answer["id"]] = caller
            caller.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=self.read_caller, args=[answer["id"], caller], daemon=True).start()
        elif data := packet.get("data"):
            self.streams[data["id"]].sendall(data["bytes"])
        elif closed := packet.get("close_response"):
            self.streams.pop(closed["id"]).shutdown(socket.SHUT_RDWR)

    def read_caller(self, stream: int, caller: socket.socket) -> None:
        with caller, contextlib.suppress(OSError):
            while chunk := caller.recv(32768):
                self.outbox.put({"type": DATA, "data": {"id": stream, "bytes": chunk}})
        self.outbox.put({"type": CLOSE_REQ, "close_request": {"id": stream}})


def connect(packets: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
    metadata = dict(context.invocation_metadata())
    context.send_initial_metadata([("serverid", "stand-in"), ("servercount", "1")])
    agent = Agent()
    agents.update({host: agent for kind, host in parse_qsl(metadata["agentidentifiers"]) if kind in ("ipv4", "ipv6", "host")})
    print("agent", metadata["agentid"], metadata["agentidentifiers"], flush=True)
    threading.Thread(target=agent.read_agent, args=[packets], daemon=True).start()
    return (encode(PACKET, packet) for packet in iter(agent.outbox.get, None))


parser = argparse.ArgumentParser()
for flag in ("uds-name", "agent-port", "cluster-ca-cert", "cluster-cert", "cluster-key"):
    parser.add_argument(f"--{flag}", type=Path)
flags, _ = parser.parse_known_args()
service = grpc.method_handlers_generic_handler("AgentService", {"Connect": grpc.stream_stream_rpc_method_handler(connect)})
server = grpc.server(ThreadPoolExecutor(16), [service])
pair = (flags.cluster_key.read_bytes(), flags.cluster_cert.read_bytes())
server.add_secure_port(f"0.0.0.0:{flags.agent_port}", grpc.ssl_server_credentials([pair], flags.cluster_ca_cert.read_bytes(), True))
server.start()

flags.uds_name.unlink(missing_ok=True)
listener = socket.socket(socket.AF_UNIX)
listener.bind(str(flags.uds_name))
listener.listen()
while True:
    caller, _ = listener.accept()
    address = caller.recv(4096).split()[1].decode()
    if agent := agents.get(address.rpartition(":")[0]):
        agent.dialing[random := next(numbers)] = caller
        agent.outbox.put({"dial_request": {"protocol": "tcp", "address": address, "random": random}})
    else:
        caller.close()
