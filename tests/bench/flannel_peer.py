"""A node whose pods' packets take flannel's path: its devices, routes and iptables rules, and the real kube-proxy's rules.

flanneld carries no packet. So where it is not on PATH, commands make what it would. coracle is only the kubelet here.
"""

import shutil

import box
import control
from flannel import BRIDGE
from node import Node

CLUSTER = "10.244.0.0/16"
MTU = 1450
KUBE_PROXY = (f"kube-proxy --kubeconfig=/etc/coracle/admin.conf --proxy-mode=nftables --cluster-cidr={CLUSTER} --oom-score-adj=0 "
              "--conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0")
FLANNELD = shutil.which("flanneld")


class FlannelPeer(Node):
    def configure(self, backend: str | None) -> None:
        folder = f"{self.disk}/etc"
        box.write(f"{folder}/config.yaml", {"network": {"cniConfDir": "/etc/coracle/cni"}})
        box.write(f"{folder}/cni/flannel.conflist", {"cniVersion": "1.0.0", "name": "flannel", "plugins": [
            {**BRIDGE, "mtu": MTU, "ipam": {"type": "host-local", "subnet": self.subnets[4]}}]})
        box.write(f"{folder}/admin.conf", control.kubeconfig("admin"))
        box.write(f"{folder}/flannel.json", {"Network": CLUSTER, "Backend": {"Type": backend}})

    def start(self) -> None:
        super().start()
        self.run(f"""sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1
            {KUBE_PROXY} >>/var/log/kube-proxy.log 2>&1 &
            echo $! >/run/network.pids""")

    def kill(self) -> None:
        super().kill()
        self.run("kill -KILL $(</run/network.pids)")

    def tunnel_address(self) -> str:
        return self.subnets[4].split("/")[0]

    def tunnel_mac(self) -> str:
        return f"02:00:00:00:02:{self.number}"

    def connect(self, other: "FlannelPeer") -> None:
        if FLANNELD:
            self.run(f"""NODE_NAME={self.name} {FLANNELD} --kube-subnet-mgr --ip-masq --kubeconfig-file=/etc/coracle/admin.conf \\
                    --net-config-path=/etc/coracle/flannel.json >>/var/log/flannel.log 2>&1 &
                echo $! >>/run/network.pids""")
            return
        own = self.subnets[4]
        self.run(f"""ip link add flannel.1 address {self.tunnel_mac()} mtu {MTU} up \\
                type vxlan id 1 local {self.addresses[4]} dev eth0 dstport 8472 nolearning
            ip address add {self.tunnel_address()}/32 dev flannel.1
            ip neighbour add {other.tunnel_address()} lladdr {other.tunnel_mac()} dev flannel.1 nud permanent
            bridge fdb add {other.tunnel_mac()} dev flannel.1 dst {other.addresses[4]} self permanent
            ip route add {other.subnets[4]} via {other.tunnel_address()} dev flannel.1 onlink
            nat() {{ iptables -t nat -A FLANNEL-POSTRTG "$@"; }}
            iptables -t nat -N FLANNEL-POSTRTG; iptables -t nat -A POSTROUTING -j FLANNEL-POSTRTG
            nat -m mark --mark 0x4000/0x4000 -j RETURN
            nat -s {own} -d {CLUSTER} -j RETURN
            nat -s {CLUSTER} -d {own} -j RETURN
            nat ! -s {CLUSTER} -d {own} -j RETURN
            nat -s {CLUSTER} ! -d 224.0.0.0/4 -j MASQUERADE --random-fully
            nat ! -s {CLUSTER} -d {CLUSTER} -j MASQUERADE --random-fully
            iptables -N FLANNEL-FWD; iptables -A FORWARD -j FLANNEL-FWD
            iptables -A FLANNEL-FWD -s {CLUSTER} -j ACCEPT; iptables -A FLANNEL-FWD -d {CLUSTER} -j ACCEPT""")
