"""What the test drivers share: protobuf messages as dicts, and a gRPC server that a case can watch and hold up.

A schema maps a field's number to (name, type). A type is str, bytes, int, bool, dict (a map of strings), another schema,
or one of these in a list when the field repeats. The codec is written apart from the node's, so that each checks the other.

In its working folder a driver appends each call to `calls`, as a line of JSON. While `hold.METHOD` exists, that method
does its work, creates `held.METHOD` and withholds its answer. While `fail.METHOD` exists, it refuses,
with the gRPC code that the file names or else with UNAVAILABLE.
"""

import json
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

Schema = dict[int, tuple[str, Any]]
Message = dict[str, Any]
PAIR: Schema = {1: ("key", str), 2: ("value", str)}
REGISTRY = "/var/lib/kubelet/plugins_registry"


def varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    if data[at] < 0x80:
        return data[at], at + 1
    high, end = read_varint(data, at + 1)
    return high << 7 | data[at] & 0x7F, end


def unpack(data: bytes) -> Iterator[int]:
    """A repeated number comes as one run of bytes."""
    at = 0
    while at < len(data):
        number, at = read_varint(data, at)
        yield number


def encode(schema: Schema, message: Message) -> bytes:
    out = b""
    for number, (name, kind) in schema.items():
        if name not in message:
            continue
        values = [message[name]]
        if kind is dict:
            kind, values = PAIR, [{"key": key, "value": value} for key, value in message[name].items()]
        elif isinstance(kind, list):
            kind, values = kind[0], message[name]
        for value in values:
            if kind in (int, bool):
                out += varint(number << 3) + varint(int(value))
            else:
                body = value.encode() if kind is str else value if kind is bytes else encode(kind, value)
                out += varint(number << 3 | 2) + varint(len(body)) + body
    return out


def decode(schema: Schema, data: bytes) -> Message:
    """Fields that the schema lacks, and those at their default, are left out."""
    message: Message = {}
    at = 0
    while at < len(data):
        key, at = read_varint(data, at)
        value: Any
        value, at = read_varint(data, at)
        if key & 7 == 2:
            value, at = data[at:at + value], at + value
        if key >> 3 not in schema:
            continue
        name, kind = schema[key >> 3]
        one = kind[0] if isinstance(kind, list) else PAIR if kind is dict else kind
        if one is int and isinstance(value, bytes):
            message.setdefault(name, []).extend(unpack(value))
            continue
        value = value.decode() if one is str else one(value) if one in (bytes, int, bool) else decode(one, value)
        if kind is dict:
            message.setdefault(name, {})[value["key"]] = value.get("value", "")
        elif isinstance(kind, list):
            message.setdefault(name, []).append(value)
        elif value not in ("", 0):
            message[name] = value
    return message


class Service:
    def __init__(self, name: str) -> None:
        self.name = name
        self.methods: dict[str, grpc.RpcMethodHandler] = {}

    def unary(self, name: str, request: Schema, answer: Schema) -> Callable:
        def add(work: Callable[[Message], Message | None]) -> Callable:
            def handle(data: bytes, context: grpc.ServicerContext) -> bytes:
                message = decode(request, data)
                with open("calls", "a") as calls:
                    calls.write(json.dumps({"call": name, **message}) + "\n")
                if os.path.exists(f"fail.{name}"):
                    context.abort(grpc.StatusCode[Path(f"fail.{name}").read_text().strip() or "UNAVAILABLE"], "told to fail")
                result = work(message) or {}
                while os.path.exists(f"hold.{name}"):
                    Path(f"held.{name}").touch()
                    time.sleep(0.05)
                return encode(answer, result)

            self.methods[name] = grpc.unary_unary_rpc_method_handler(handle)
            return work

        return add

    def stream(self, name: str, answer: Schema) -> Callable:
        def add(work: Callable[[Callable[[], bool]], Iterator[Message]]) -> Callable:
            def handle(_: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
                return (encode(answer, message) for message in work(context.is_active))

            self.methods[name] = grpc.unary_stream_rpc_method_handler(handle)
            return work

        return add


def serve(path: str, *services: Service) -> grpc.Server:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    handlers = [grpc.method_handlers_generic_handler(service.name, service.methods) for service in services]
    server = grpc.server(ThreadPoolExecutor(16), handlers)
    server.add_insecure_port(f"unix:{path}")
    server.start()
    return server


def call(path: str, method: str, request: bytes) -> bytes:
    """Names the socket's path as the authority, as grpc-go does when it is given a bare path."""
    with grpc.insecure_channel(f"unix:{path}", [("grpc.default_authority", path)]) as channel:
        return channel.unary_unary(method)(request, timeout=20)


def register(kind: str, name: str, version: str, *services: Service) -> None:
    """Serves `services` and announces them in the plugin registry, until the process ends."""
    endpoint = f"/var/lib/kubelet/plugins/{name}/plugin.sock"
    registration = Service("pluginregistration.Registration")
    info: Schema = {1: ("type", str), 2: ("name", str), 3: ("endpoint", str), 4: ("versions", [str])}
    registration.unary("GetInfo", {}, info)(lambda _: {"type": kind, "name": name, "endpoint": endpoint, "versions": [version]})
    registration.unary("NotifyRegistrationStatus", {1: ("registered", bool), 2: ("error", str)}, {})(lambda _: None)
    servers = [serve(endpoint, *services), serve(f"{REGISTRY}/{name}-reg.sock", registration)]
    servers[0].wait_for_termination()
