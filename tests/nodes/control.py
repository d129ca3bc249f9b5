"""An API server with no controllers. The test writes what they would.

Emulation is too slow for it. So for nodes in the guest it runs outside, in a lab of its own, at the end of a wire.
"""

import http.client
import json
import os
import signal
import ssl
import sys
from pathlib import Path

import cluster
from cluster import PKI
from isolation import NODE_IP, sh

NODES = "/api/v1/nodes"
PODS = "/api/v1/namespaces/default/pods"
SERVICES = "/api/v1/namespaces/default/services"
SLICES = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices"
POLICIES = "/apis/networking.k8s.io/v1/namespaces/default/networkpolicies"
RBAC = "/apis/rbac.authorization.k8s.io/v1"
# These two are there only in the guest.
AUTHORITY = os.environ.get("LAB_AUTHORITY")
GUESTS_NETWORK = "/var/tmp/network"
RIGHTS = Path(__file__).parents[2] / "cluster/src/network/rights.yaml"


def call(method: str, path: str, body: object = None) -> dict:
    kind = "application/merge-patch+json" if method == "PATCH" else "application/yaml"
    connection = http.client.HTTPSConnection(NODE_IP, 6443, context=ssl.create_default_context(cafile=PKI / "ca.crt"))
    text = body if isinstance(body, str | None) else json.dumps(body)
    connection.request(method, path, text, {"Authorization": "Bearer admin", "Content-Type": kind})
    answer = connection.getresponse()
    said = answer.read()
    if answer.status >= 300:
        raise RuntimeError(f"{method} {path}: {said!r}")
    return json.loads(said) if said.startswith(b"{") else {}


def is_ready() -> bool:
    try:
        return call("GET", "/readyz") == {} and bool(call("GET", "/api/v1/namespaces/default"))
    except (OSError, RuntimeError):
        return False


def launch_apiserver() -> None:
    cluster.start("apiserver", f"""kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address={NODE_IP}
        --service-cluster-ip-range=10.96.0.0/16,fd96::/112 --token-auth-file={PKI}/tokens.csv
        --tls-cert-file={PKI}/apiserver.crt --tls-private-key-file={PKI}/apiserver.key --authorization-mode=Node,RBAC
        --enable-admission-plugins=NodeRestriction --disable-admission-plugins=ServiceAccount,TaintNodesByCondition
        --service-account-issuer=https://kubernetes.default.svc --service-account-key-file={PKI}/sa.key
        --service-account-signing-key-file={PKI}/sa.key --enable-priority-and-fairness=false""".split())


def start(nodes: str) -> None:
    """Each node's token is its name."""
    cluster.issue_certificates()
    tokens = ["admin,admin,0,system:masters", *(f"{name},system:node:{name},{name},system:nodes" for name in nodes)]
    cluster.write(PKI / "tokens.csv", "\n".join(tokens))
    cluster.start("etcd", "etcd --data-dir /run/etcd --listen-client-urls http://127.0.0.1:2379 "
                          "--advertise-client-urls http://127.0.0.1:2379".split())
    launch_apiserver()


def join_lan(nodes: str) -> None:
    if AUTHORITY:
        cluster.write(PKI / "ca.crt", AUTHORITY)
        sh(f"nsenter --net={GUESTS_NETWORK} ip link set eth0 netns 1; ip link set eth0 master lan up")
    else:
        sh(f"ip address add {NODE_IP}/24 dev lan")
        start(nodes)


def serve_guest(nodes: str) -> None:
    """Prints its certificate authority once it is ready, and serves until its input ends."""
    sh(f"ip link delete eth0; ip tuntap add guest mode tap; ip address add {NODE_IP}/24 dev guest; ip link set guest up")
    start(nodes)
    wait()
    print(json.dumps((PKI / "ca.crt").read_text()), flush=True)
    sys.stdin.read()


def go_away() -> None:
    if AUTHORITY:
        sh("ip link set eth0 nomaster")
    else:
        cluster.stop("apiserver", signal.SIGKILL)


def come_back() -> None:
    if AUTHORITY:
        sh("ip link set eth0 master lan")
    else:
        launch_apiserver()
    wait()


def wait() -> None:
    cluster.wait("the API server", is_ready)


def grant_rights() -> None:
    for document in RIGHTS.read_text().split("\n---"):
        call("POST", f"{RBAC}/clusterrole{'bindings' if 'kind: ClusterRoleBinding' in document else 's'}", document)


def kubeconfig(name: str) -> dict:
    return {"apiVersion": "v1", "kind": "Config", "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": {"server": f"https://{NODE_IP}:6443",
                                                     "certificate-authority": f"{PKI}/ca.crt"}}],
            "users": [{"name": name, "user": {"token": name}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": name}}]}
