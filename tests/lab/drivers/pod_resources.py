"""pod_resources.py List | GetAllocatableResources | Get POD NAMESPACE: asks the pod-resources socket, and prints JSON."""

import json
import sys

from wire import Schema, call, decode, encode

DEVICES: Schema = {1: ("resource", str), 2: ("ids", [str])}
CLAIMED: Schema = {1: ("cdi", [{1: ("name", str)}]), 2: ("driver", str), 3: ("pool", str), 4: ("device", str)}
CONTAINER: Schema = {1: ("name", str), 2: ("devices", [DEVICES]), 5: ("claims", [{2: ("name", str), 4: ("devices", [CLAIMED])}])}
POD: Schema = {1: ("name", str), 2: ("namespace", str), 3: ("containers", [CONTAINER])}
ANSWERS = {"List": {1: ("pods", [POD])}, "GetAllocatableResources": {1: ("devices", [DEVICES])}, "Get": {1: ("pod", POD)}}

method, *names = sys.argv[1:]
request = encode({1: ("name", str), 2: ("namespace", str)}, dict(zip(("name", "namespace"), names, strict=False)))
answer = call("/var/lib/kubelet/pod-resources/kubelet.sock", f"/v1.PodResourcesLister/{method}", request)
print(json.dumps(decode(ANSWERS[method], answer)))
