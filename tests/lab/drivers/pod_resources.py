"""pod_resources.py List | GetAllocatableResources | Get POD NAMESPACE: asks the pod-resources socket, and prints JSON."""

import json
import sys

from wire import Schema, call, decode, encode

TOPOLOGY: Schema = {1: ("nodes", [{1: ("id", int)}])}
DEVICES: Schema = {1: ("resource", str), 2: ("ids", [str]), 3: ("topology", TOPOLOGY)}
MEMORY: Schema = {1: ("type", str), 2: ("size", int), 3: ("topology", TOPOLOGY)}
CLAIMED: Schema = {1: ("cdi", [{1: ("name", str)}]), 2: ("driver", str), 3: ("pool", str), 4: ("device", str)}
CONTAINER: Schema = {1: ("name", str), 2: ("devices", [DEVICES]), 3: ("cpus", [int]), 4: ("memory", [MEMORY]),
                     5: ("claims", [{2: ("name", str), 4: ("devices", [CLAIMED])}])}
POD: Schema = {1: ("name", str), 2: ("namespace", str), 3: ("containers", [CONTAINER])}
ALLOCATABLE: Schema = {1: ("devices", [DEVICES]), 2: ("cpus", [int]), 3: ("memory", [MEMORY])}
ANSWERS = {"List": {1: ("pods", [POD])}, "GetAllocatableResources": ALLOCATABLE, "Get": {1: ("pod", POD)}}

method, *names = sys.argv[1:]
request = encode({1: ("name", str), 2: ("namespace", str)}, dict(zip(("name", "namespace"), names, strict=False)))
answer = call("/var/lib/kubelet/pod-resources/kubelet.sock", f"/v1.PodResourcesLister/{method}", request)
print(json.dumps(decode(ANSWERS[method], answer)))
