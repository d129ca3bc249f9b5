"""A neighbour whose network is the real flannel's and kube-proxy's. It takes `flanneld` from PATH."""

import box
import control
from node import Node

# flannel's own CNI plugin hands this to the bridge plugin. The MTU suits every backend.
BRIDGE = {"type": "bridge", "bridge": "cni0", "isDefaultGateway": True, "hairpinMode": True, "mtu": 1420}
KUBE_PROXY = """kube-proxy --kubeconfig=/etc/coracle/admin.conf --proxy-mode=nftables --cluster-cidr=10.244.0.0/16,fd44::/16
    --nodeport-addresses=10.77.0.0/24,fd77::/64 --oom-score-adj=0 --conntrack-max-per-core=0
    --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0"""


class FlannelNode(Node):
    backend: str | None = None
    is_started = False

    def configure(self, backend: str | None) -> None:
        folder = f"{self.disk}/etc"
        ranges = [[{"subnet": subnet}] for subnet in self.subnets.values()]
        box.write(f"{folder}/config.yaml", {"network": {"cniConfDir": "/etc/coracle/cni"}})
        box.write(f"{folder}/cni/flannel.conflist", {"cniVersion": "1.0.0", "name": "flannel", "plugins": [
            {**BRIDGE, "ipam": {"type": "host-local", "ranges": ranges}}]})
        box.write(f"{folder}/admin.conf", control.kubeconfig("admin"))
        box.write(f"{folder}/flannel.json", {"Network": "10.244.0.0/16", "IPv6Network": "fd44::/16", "EnableIPv6": True,
                                             "Backend": {"Type": backend, "PersistentKeepaliveInterval": 25}})
        if self.is_started and backend != self.backend:
            self.run("""kill -KILL $(</run/flannel.pid)
                for device in $(ip -brief link | grep -o '^flannel[^ @]*'); do ip link delete $device; done""")
            self.start_flannel()
        self.backend = backend

    def register(self) -> None:
        """flannel 0.20 crashes on a Node that has no annotation yet."""
        super().register()
        control.call("PATCH", f"{control.NODES}/{self.name}", {"metadata": {"annotations": {"example.test/network": "flannel"}}})

    def start(self) -> None:
        super().start()
        self.run(f"""sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1
            {" ".join(KUBE_PROXY.split())} >>/var/log/kube-proxy.log 2>&1 &""")
        self.start_flannel()
        self.is_started = True

    def start_flannel(self) -> None:
        self.run(f"""NODE_NAME={self.name} flanneld --kube-subnet-mgr --ip-masq --kubeconfig-file=/etc/coracle/admin.conf \\
                --net-config-path=/etc/coracle/flannel.json >>/var/log/flannel.log 2>&1 &
            echo $! >/run/flannel.pid""")
