"""k3s's cloud controller: it gives a Node the addresses of its annotations, and only then takes its taint off."""

import time

from api import api

UNINITIALIZED = "node.cloudprovider.kubernetes.io/uninitialized"


def initialise_nodes() -> None:
    while True:
        for node in api("GET", "/api/v1/nodes")["items"]:
            path = "/api/v1/nodes/" + node["metadata"]["name"]
            said = node["metadata"].get("annotations", {})
            if "k3s.io/internal-ip" not in said:
                continue
            addresses = [{"type": "InternalIP", "address": address} for address in said["k3s.io/internal-ip"].split(",")]
            addresses.append({"type": "Hostname", "address": said["k3s.io/hostname"]})
            taints = [taint for taint in node["spec"].get("taints", []) if taint["key"] != UNINITIALIZED]
            if node["status"].get("addresses") != addresses:
                api("PATCH", path + "/status", {"status": {"addresses": addresses}})
            elif taints != node["spec"].get("taints", []):
                version = {"resourceVersion": node["metadata"]["resourceVersion"]}
                api("PATCH", path, {"metadata": version, "spec": {"taints": taints}})
        time.sleep(0.5)
