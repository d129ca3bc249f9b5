"""The benchmarks' Services. They have no selector, so their endpoints are what is written here."""

import contextlib
import json
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from workload import call

SERVICES = "/api/v1/namespaces/default/services"
SLICES = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices"
MANY_SERVICES = 2000


def endpoint_slice(service: str, addresses: list[str]) -> dict[str, Any]:
    return {"metadata": {"name": service, "labels": {"kubernetes.io/service-name": service}}, "addressType": "IPv4",
            "ports": [{"port": 8080}], "endpoints": [{"addresses": [address]} for address in addresses]}


def create_service(name: str, addresses: list[str]) -> str:
    service = json.load(call("POST", SERVICES, {"metadata": {"name": name}, "spec": {"ports": [{"port": 80}]}}))
    call("POST", SLICES, endpoint_slice(name, addresses))
    return service["spec"]["clusterIP"]


def create_other_services(count: int, first: int = 0) -> None:
    """Each has five endpoints, which are not on this machine."""
    def remote(number: int) -> list[str]:
        return [f"10.{128 + n}.{number // 250}.{number % 250 + 1}" for n in range(5)]

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: create_service(f"other-{n}", remote(n)), range(first, first + count)))


def await_answer(address: str, pod: str) -> None:
    deadline = time.monotonic() + 300
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), urllib.request.urlopen(f"http://{address}/name", timeout=1) as reply:
            if reply.read().decode().strip() == pod:
                return
        time.sleep(0.002)
    raise SystemExit(f"{pod} does not answer at {address}")
