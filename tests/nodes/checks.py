"""What is asked of three nodes. Each check leaves the cluster as it found it."""

import itertools
import json
import os
import socket
import struct

import control
import traffic
from control import call
from isolation import sh
from machines import GATEWAY, Machine
from node import CORACLE, FLANNEL, Node, Pod, expect, say
from traffic import PORT, Stream, ask

OUTSIDE = os.getpid()
CLUSTER_IPS = {4: "10.96.7.7", 6: "fd96::7"}
NODE_PORT = 30080
OVERHEAD = {"vxlan": {4: 50, 6: 70}, "host-gw": {4: 0, 6: 0}, "wireguard": {4: 80, 6: 80}}


class Cluster:
    """Nodes a, b and c, with a pod each. A Service leads to the pod on b."""

    def __init__(self, families: list[int], protocols: list[str], backend: str, last: type[Node]) -> None:
        self.families = families
        self.protocols = protocols
        self.backend = backend
        self.nodes = [Node("a", 11, families), Node("b", 12, families), last("c", 13, families)]
        for node in self.nodes:
            node.boot()
            node.plug_into_lan(node.number)
            node.configure(backend)
        control.wait()
        control.grant_rights()
        for node in self.nodes:
            node.register()
            node.start()
        self.pods = [Pod(f"on-{node.name}", node) for node in self.nodes]
        for pod in self.pods:
            pod.serve(protocols)
        traffic.serve(OUTSIDE, "outside", "TCP")
        ports = [{"name": protocol.lower(), "protocol": protocol, "port": PORT} for protocol in protocols]
        call("POST", control.SERVICES, {"metadata": {"name": "web"}, "spec": {
            "type": "NodePort", "ports": [{**port, "port": 80, "nodePort": NODE_PORT} for port in ports],
            "clusterIPs": [CLUSTER_IPS[family] for family in families], "clusterIP": CLUSTER_IPS[families[0]],
            "ipFamilyPolicy": "RequireDualStack" if len(families) > 1 else "SingleStack",
            "ipFamilies": [f"IPv{family}" for family in families]}})
        for family in families:
            call("POST", control.SLICES, {
                "metadata": {"name": f"web-{family}", "labels": {"kubernetes.io/service-name": "web"}}, "ports": ports,
                "addressType": f"IPv{family}", "endpoints": [{"addresses": [self.pods[1].addresses[family]], "nodeName": "b"}]})

    def use(self, backend: str) -> None:
        self.backend = backend
        for node in self.nodes:
            node.configure(backend)
        for node in self.nodes:
            expect(f"{node.name} announces its backend", lambda n=node: n.annotation("backend-type"), backend)

    def pod_mtu(self, uplink: int = 1500) -> int:
        return uplink - OVERHEAD[self.backend][max(self.families)]

    def all_reach_all(self, seconds: float = 30) -> None:
        for pod, other in itertools.permutations(self.pods, 2):
            pod.reaches(other, seconds)

    def move(self, node: Node) -> None:
        """Gives it new addresses, as a new DHCP lease would."""
        node.set_address(int(node.addresses[4].split(".")[3]) + 10)
        # Its connections to the API server have died with the address.
        expect("the announced address", lambda: node.annotation("public-ip"), node.addresses[4], 90)
        # The old address would still lead to it.
        for other in self.nodes:
            other.run("ip neighbour flush dev eth0")
        self.all_reach_all(90)

    def service_answers(self, pod: Pod, seconds: float = 30) -> None:
        for family, protocol in itertools.product(self.families, self.protocols):
            expect(f"{pod.name} calls the Service by {protocol}", lambda f=family, p=protocol: ask(pod.pid, CLUSTER_IPS[f], 80, p),
                   f"on-b {pod.addresses[family]}", seconds)


def first_address(node: Node, family: int) -> str:
    return node.subnets[family].split("/")[0]


def pods(it: Cluster) -> None:
    a, b, _ = it.nodes
    on_a, on_b, _ = it.pods
    it.all_reach_all()
    expect("the pods' MTU", lambda: [pod.mtu() for pod in it.pods], [it.pod_mtu()] * 3)
    on_a.reaches(on_b, protocol="UDP", packet_bytes=it.pod_mtu())
    conditions = {condition["type"]: condition["status"] for condition in a.object()["status"]["conditions"]}
    expect("NetworkUnavailable", lambda: conditions.get("NetworkUnavailable"), "False", 0)
    for family in it.families:
        own = a.addresses[family] if it.backend == "host-gw" else first_address(a, family)
        Stream(on_a.pid, on_b.addresses[family]).echo()
        expect("a host calls another's pod", lambda f=family: ask(a.pid, on_b.addresses[f]), f"on-b {own}")
        expect("a pod calls out", lambda f=family: ask(on_a.pid, GATEWAY[f]), f"outside {a.addresses[family]}")
        for node, seen in ((a, own), (b, GATEWAY[family])):
            sh(f"ip route replace {b.subnets[family]} via {node.addresses[family]}")
            expect(f"the outside calls through {node.name}", lambda f=family: ask(OUTSIDE, on_b.addresses[f]), f"on-b {seen}")
        sh(f"ip route delete {b.subnets[family]}")
    say(f"{it.backend}: pods reach one another with their own addresses, in packets of up to {it.pod_mtu()} bytes")


def services(it: Cluster) -> None:
    a, b, _ = it.nodes
    it.service_answers(it.pods[0])
    for family, protocol in itertools.product(it.families, it.protocols):
        for caller, address, port in ((a.pid, CLUSTER_IPS[family], 80), (OUTSIDE, a.addresses[family], NODE_PORT)):
            expect(f"{protocol} to {address}", lambda args=(caller, address, port, protocol): ask(*args).split()[0], "on-b")
    call("PATCH", f"{control.SERVICES}/web", {"spec": {"externalTrafficPolicy": "Local"}})
    for family in it.families:
        expect("a node port with policy Local", lambda f=family: [ask(OUTSIDE, node.addresses[f], NODE_PORT) for node in (a, b)],
               ["nobody", f"on-b {GATEWAY[family]}"])
    call("PATCH", f"{control.SERVICES}/web", {"spec": {"externalTrafficPolicy": "Cluster"}})
    say(f"{it.backend}: a Service leads to another node's pod, by {', '.join(it.protocols)}")


def policies(it: Cluster) -> None:
    on_a, on_b, on_c = it.pods

    def only(name: str) -> dict:
        return {"podSelector": {"matchLabels": {"name": name}}}

    it.all_reach_all()
    ports = [{"protocol": protocol, "port": PORT} for protocol in it.protocols]
    for name, spec in (("in", {**only("on-b"), "ingress": [{"from": [only("on-a")], "ports": ports}]}),
                       ("out", {**only("on-a"), "policyTypes": ["Egress"], "egress": [{"to": [only("on-b")]}]})):
        call("POST", control.POLICIES, {"metadata": {"name": name}, "spec": spec})
    for family in it.families:
        for protocol in it.protocols:
            expect(f"ingress by {protocol} is denied", lambda f=family, p=protocol: on_c.ask(on_b, f, protocol=p), "nobody")
        expect("ingress through the Service is denied", lambda f=family: ask(on_c.pid, CLUSTER_IPS[f], 80), "nobody", 0)
        expect("egress is denied", lambda f=family: on_a.ask(on_c, f), "nobody")
    it.service_answers(on_a)
    on_c.reaches(on_a)
    call("DELETE", control.POLICIES)
    it.all_reach_all()
    say(f"{it.backend}: policies tell the pods of two other nodes apart")


def beside_flannel(it: Cluster) -> None:
    """Node c runs flannel and kube-proxy."""
    on_a, on_b, on_c = it.pods
    it.all_reach_all()
    for pod, other in ((on_a, on_c), (on_c, on_a)):
        pod.reaches(other, protocol="UDP", packet_bytes=min(pod.mtu(), other.mtu()))
    for server, caller in ((on_c, on_a), (on_b, on_c)):
        for family in it.families:
            endpoint = {"addresses": [server.addresses[family]], "nodeName": server.node.name}
            call("PATCH", f"{control.SLICES}/web-{family}", {"endpoints": [endpoint]})
        for family, protocol in itertools.product(it.families, it.protocols):
            expect(f"{caller.name} calls the Service", lambda args=(caller.pid, CLUSTER_IPS[family], 80, protocol): ask(*args),
                   f"{server.name} {caller.addresses[family]}")
            for route in ((caller.node.pid, CLUSTER_IPS[family], 80), (OUTSIDE, caller.node.addresses[family], NODE_PORT)):
                expect(f"{protocol} to {route}", lambda args=(*route, protocol): ask(*args).split()[0], server.name)
    say(f"{it.backend}: pods, hosts and node ports reach pods and Services from flannel and kube-proxy to coracle, and back")
    it.move(on_a.node)
    say(f"{it.backend}: flannel follows a node's new address")


def restart(it: Cluster) -> None:
    on_a, on_b, _ = it.pods
    streams = [Stream(on_a.pid, *to) for f in it.families for to in ((on_b.addresses[f], PORT), (CLUSTER_IPS[f], 80))]
    links = [node.run("ip -oneline link") for node in it.nodes]
    starts = [node.log().count("other nodes reach pods by") for node in it.nodes]
    for node in it.nodes:
        node.kill()
    it.all_reach_all(0)
    it.service_answers(on_a, 0)
    for node in it.nodes:
        node.start()

    def have_started() -> bool:
        on_a.reaches(on_b, 0)
        return all(node.log().count("other nodes reach pods by") > before for node, before in zip(it.nodes, starts, strict=True))

    expect("the nodes start", have_started, True)
    for stream in streams:
        stream.echo()
    expect("the links", lambda: [node.run("ip -oneline link") for node in it.nodes], links, 0)
    say(f"{it.backend}: all holds while the daemons are dead, and their start drops no connection")


def changes(it: Cluster) -> None:
    a, b, c = it.nodes
    on_a, on_b, on_c = it.pods
    it.move(c)
    say(f"{it.backend}: a node's new address is followed")

    c.kill()
    call("DELETE", f"{control.NODES}/c")
    expect("a peer that left", a.routes, set(b.subnets.values()))
    expect("its address", lambda: c.addresses[it.families[0]] in a.run("bridge fdb; nft list table inet coracle"), False)
    family = it.families[0]
    with traffic.client(on_a.pid, on_c.addresses[family], "UDP") as early:
        def answer() -> str:
            early.sendto(b"?", (on_c.addresses[family], PORT))
            try:
                return early.recv(200).decode()
            except TimeoutError:
                return "nobody"

        expect("a pod of a peer that left", answer, "nobody", 0)
        c.register()
        c.start()
        expect("a flow that is older than the peer", answer, f"on-c {on_a.addresses[family]}")
    it.all_reach_all()
    say(f"{it.backend}: a node leaves, and joins again")

    a.run("ip link set eth0 mtu 1400")
    expect("a running pod's MTU", on_a.mtu, it.pod_mtu(1400))
    expect("the bridge's MTU", lambda: json.loads(a.run("ip -json link show coracle0"))[0]["mtu"], it.pod_mtu(1400))
    on_a.reaches(on_b, protocol="UDP", packet_bytes=it.pod_mtu(1400))
    a.run("ip link set eth0 mtu 1500")
    expect("a running pod's MTU", on_a.mtu, it.pod_mtu())
    a.run("""nft flush ruleset; ip -4 route flush proto 87; ip -6 route flush proto 87
        for device in $(ip -brief link | grep -o '^flannel[^ @]*'); do ip link delete $device; done""")
    it.all_reach_all(60)
    say(f"{it.backend}: the MTU follows the uplink, and what another program removes comes back")


def offline_reboot(it: Cluster) -> None:
    a = it.nodes[0]
    on_a, on_b, _ = it.pods
    control.go_away()
    a.power_off()
    a.boot()
    a.start()
    a.plug_into_lan(a.number)
    on_a.serve(it.protocols)
    it.all_reach_all(60)
    it.service_answers(on_a)
    expect("the pod's MTU", on_a.mtu, on_b.mtu(), 0)
    control.come_back()
    expect("the pod's status", lambda: [it["ip"] for it in call("GET", f"{control.PODS}/on-a")["status"]["podIPs"]],
           [*on_a.addresses.values()])
    say(f"{it.backend}: after a reboot with no API server, a pod reaches the other nodes' pods and the Service")


def odd_peers(it: Cluster) -> None:
    a, b, c = it.nodes
    announced = {"kube-subnet-manager": "true", "backend-type": "vxlan", "public-ip": "10.77.0.99", "backend-data": "{"}
    call("POST", control.NODES, {"spec": {"podCIDRs": ["10.244.99.0/24"]}, "metadata": {
        "name": "odd", "annotations": {FLANNEL + name: value for name, value in announced.items()}}})
    expect("a bad annotation is named", lambda: f"node odd gets no route: {FLANNEL}backend-data" in a.log(), True)
    expect("the routes", a.routes, {*b.subnets.values(), *c.subnets.values()}, 0)
    call("DELETE", f"{control.NODES}/odd")
    for value, wanted in (("10.77.0.200", "10.77.0.200"), (None, a.addresses[4])):
        call("PATCH", f"{control.NODES}/a", {"metadata": {"annotations": {f"{FLANNEL}public-ip-overwrite": value}}})
        expect("the announced address", lambda: a.annotation("public-ip"), wanted)
    it.all_reach_all()
    say("a malformed peer is named and skipped, and an operator's address is announced")


def forged_packets(it: Cluster) -> None:
    """A VXLAN packet for the pod on b, which claims to be from the pod on c."""
    a, b, _ = it.nodes
    on_a, on_b, on_c = it.pods
    header = struct.pack("!BBHIBBH4s4s", 0x45, 0, 28, 0, 64, socket.IPPROTO_UDP, 0,
                         socket.inet_aton(on_c.addresses[4]), socket.inet_aton(on_b.addresses[4]))
    checksum = 0xFFFF - sum(struct.unpack("!10H", header)) % 0xFFFF
    mac = bytes.fromhex(json.loads(b.annotation("backend-data") or "")["VtepMAC"].replace(":", ""))
    packet = (b"\x08\0\0\0\0\0\x01\0" + mac + b"\x02\0\0\0\0\x01\x08\0" + header[:10] + struct.pack("!H", checksum) + header[12:]
              + struct.pack("!4H", 9, 9000, 8, 0))
    with traffic.client(on_b.pid, "0.0.0.0", "UDP") as listener:
        listener.bind(("", 9000))

        def arrives(sender: int) -> bool:
            with traffic.client(sender, "0.0.0.0", "UDP") as forger:
                forger.sendto(packet, (b.addresses[4], 8472))
            try:
                return bool(listener.recvfrom(1))
            except TimeoutError:
                return False

        expect("from a node", lambda: arrives(a.pid), True)
        expect("from others", lambda: [arrives(sender) for sender in (OUTSIDE, on_a.pid, on_b.pid)], [False] * 3, 0)
    say("vxlan: the tunnel takes packets from nodes, and none from a pod or a stranger")


def never_in_the_clear(it: Cluster) -> None:
    a, b, _ = it.nodes
    on_a, on_b, _ = it.pods
    # On a shared link, routes past the tunnel would work if nothing forbade them.
    past = [(node, f"{other.subnets[f].replace('/24', '/25').replace('/64', '/65')} via {other.addresses[f]}")
            for node, other in ((a, b), (b, a)) for f in it.families]
    for node, route in past:
        node.run(f"ip route add {route}")
    expect("past the tunnel", lambda: {on_a.ask(on_b, family) for family in it.families}, {"nobody"}, 0)
    for node, route in past:
        node.run(f"ip route delete {route}")
    on_a.reaches(on_b)
    say("wireguard: no packet between pods takes a route past the tunnel")


def doctor(it: Cluster) -> None:
    a, b, _ = it.nodes
    port = {"vxlan": 8472, "wireguard": 51820}[it.backend]

    def finds(check: str, *words: str) -> None:
        said = a.complaints(check)
        expect(f"doctor says {said!r}", lambda: [word for word in words if word not in said], [], 0)

    expect("a sound node", lambda: a.complaints("tunnel", "rights", "firewall", "ranges", "modules"), "", 0)
    wall = f"nft 'table inet wall {{ chain local {{ type filter hook input priority 0; udp dport {port} drop; }}; }}'"
    b.run(wall)
    finds("tunnel", "node b", f"UDP port {port}")
    b.run("nft delete table inet wall")
    a.run(f"{wall}; iptables-nft -P FORWARD DROP")
    a.run("ip link add vpn0 up type veth peer name vpn1; ip route add 10.96.0.0/12 dev vpn0 table 52")
    a.run("ip address add 10.244.12.200/25 dev vpn0 noprefixroute")
    binding = call("GET", f"{control.RBAC}/clusterrolebindings")["items"]
    ours = [one for one in binding if one["metadata"]["name"].startswith("coracle")]
    for one in ours:
        call("PATCH", f"{control.RBAC}/clusterrolebindings/{one['metadata']['name']}", {"subjects": None})
    finds("rights", "endpointslices", "networkpolicies", "nodes", "coracle join --print-manifest")
    for one in ours:
        call("PATCH", f"{control.RBAC}/clusterrolebindings/{one['metadata']['name']}", {"subjects": one["subjects"]})
    said = a.complaints("firewall", "ranges")
    words = ["chain FORWARD of table ip filter", f"chain local of table inet wall drops UDP port {port}",
             "Service range 10.96.0.0/16 overlaps 10.96.0.0/12", "node b's pod range 10.244.12.0/24 overlaps 10.244.12.128/25", "vpn0"]
    expect(f"doctor says {said!r}", lambda: [word for word in words if word not in said], [], 0)
    a.run("nft delete table inet wall; iptables-nft -P FORWARD ACCEPT; ip link delete vpn0")
    it.all_reach_all(60)
    say("doctor names a blocked port, a FORWARD policy, missing rights and overlapping ranges")


def bandwidth(it: Cluster) -> None:
    a = it.nodes[0]
    for way in ("ingress", "egress"):
        pod = Pod(way, a, {f"kubernetes.io/{way}-bandwidth": "1M"})
        pod.serve(["TCP"])
        it.pods[1].reaches(pod)
        # No machine is slow enough to make a limit pass that is not there: the counter shows who held the packets back.
        seconds = Stream(it.pods[1].pid, pod.addresses[it.families[0]]).echo(150_000)
        buckets = [queue for queue in json.loads(a.run("tc -json -s qdisc")) if queue["kind"] == "tbf"]
        expect(f"{way}: {seconds:.2f} s, {buckets}", lambda s=seconds, b=buckets: (s > 1, b[0]["overlimits"] > 0, b[0]["dev"][:2]),
               (True, True, "vc" if way == "ingress" else "vq"), 0)
        call("DELETE", f"{control.PODS}/{way}")
        expect("its devices go", lambda: a.run("tc qdisc").count("tbf"), 0)
    say("the bandwidth annotations hold a pod to its rate")


def cni_takes_over(it: Cluster) -> None:
    a = it.nodes[0]
    a.run("""mkdir -p /etc/cni; mount -t tmpfs none /etc/cni; mkdir /etc/cni/net.d
        echo '{"cniVersion": "1.0.0", "name": "other", "type": "ptp"}' >/etc/cni/net.d/other.conf""")
    expect("the routes beside a CNI configuration", a.routes, set())
    a.run("umount /etc/cni")
    it.all_reach_all()
    say("the node stands aside for a CNI configuration, and comes back without it")


def behind_nat(it: Cluster) -> None:
    a, _, c = it.nodes
    on_a, on_b, on_c = it.pods
    router = Machine("router")
    router.boot()
    router.plug_into_lan(50)
    c.power_off()
    c.boot()
    c.plug_into_router(router)
    c.start()
    on_c.serve(it.protocols)
    expect("the announced address", lambda: c.annotation("public-ip"), c.addresses[4])
    # Before the pod behind the NAT has sent anything.
    on_a.reaches(on_c, 60)
    it.all_reach_all(60)
    it.service_answers(on_c)
    say("wireguard: a node behind NAT reaches the others' pods and Service, and they reach its pod")
    starts = a.log().count("other nodes reach pods by")
    a.kill()
    router.run("nft 'add table inet mute; add chain inet mute out { type filter hook forward priority 0; }'")
    # A keepalive has no payload. Without them, a node that forgot the NAT's address could not learn it again.
    router.run("nft add rule inet mute out iifname home udp length 40 drop")
    a.start()
    expect("the node starts", lambda: a.log().count("other nodes reach pods by") > starts, True)
    on_a.reaches(on_c, 0)
    router.run("nft delete table inet mute")
    on_b.reaches(on_c)
    say("wireguard: a restart keeps the address that was learnt from behind the NAT")


def reset(it: Cluster) -> None:
    a, b, _ = it.nodes
    b.configure(None)
    expect("with no backend", lambda: (b.routes(), "flannel" in b.run("ip link"), it.pods[1].mtu()), (set(), False, 1500))
    a.kill()
    a.run(f"{CORACLE} reset --yes --grace 0")
    left = a.run("""ip -brief link | grep -o '^[^ @]*' | grep -vx 'ifb[01]'
        nft list tables | grep coracle || true; ls /var/lib/coracle | grep -vx import || true""")
    expect("what reset leaves", lambda: (left.split(), a.routes()), (["lo", "eth0"], set()), 0)
    say(f"{it.backend}: taking the setting away, or a reset, leaves no device or route")
