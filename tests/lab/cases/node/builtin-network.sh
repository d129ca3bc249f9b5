# With no CNI configuration, pods get both families, masquerade and host ports from the built-in bridge.
# alone: --bare
# beyond-upstream: upstream has no network of its own
# shellcheck source=/dev/null
. "$LAB_HOME/cases/node/standalone.bash"
ip netns add outside
ip link set nowhere netns outside
outside() { ip netns exec outside "$@"; }
outside ip link set nowhere up
outside ip address add 10.77.0.9/24 dev nowhere
outside ip address add fd77::9/64 dev nowhere nodad
ip address add fd77::1/64 dev eth0 nodad
mkdir -p www/cgi-bin
# shellcheck disable=SC2016
printf '#!/bin/sh\necho; echo "$REMOTE_ADDR" | sed "s/::ffff://"\n' >www/cgi-bin/who
chmod +x www/cgi-bin/who
outside busybox httpd -p 80 -h www
busybox httpd -p 127.0.0.9:81 -h www
echo 'network: {subnets: [10.5.0.0/24, "fd05::/64"], mtu: 1400}' >/etc/coracle/config.yaml
configure
launch

inside() { nsenter --net="/proc/$(pgrep -of "^httpd -f -p 8080 -h /etc -r $1")/ns/net" "${@:2}"; }
serve() { echo "exec httpd -f -p 8080 -h /etc -r $1"; }
ask() { "${@:2}" curl -gfsm 2 "http://$1" || echo nobody; }
pod web "$(serve web)" '{"containerPort": 8080, "hostPort": 8001}, {"containerPort": 8080, "hostPort": 8002, "hostIP": "127.0.0.1"}'
pod peer "$(serve peer)"
eventually 10 curl -fsm 2 http://10.5.0.3:8080/hostname
echo "addresses: $(status web '[.podIPs[].ip]') $(status peer '[.podIPs[].ip]'), $(inside web ip link show eth0 | grep -o 'mtu [0-9]*')"
echo "pod to pod: $(ask 10.5.0.2:8080/hostname inside peer) $(ask '[fd05::2]:8080/hostname' inside peer)"
eventually 10 inside peer curl -gfsm 2 'http://[fd77::9]/cgi-bin/who'
echo "the outside sees: $(ask 10.77.0.9/cgi-bin/who inside peer) $(ask '[fd77::9]/cgi-bin/who' inside peer)"
echo "host port from outside: $(ask 10.77.0.1:8001/hostname outside) $(ask '[fd77::1]:8001/hostname' outside)"
echo "from the host: $(ask 10.77.0.1:8001/hostname) $(ask 127.0.0.1:8001/hostname)"
echo "from a neighbour and itself: $(ask 10.77.0.1:8001/hostname inside peer) $(ask 10.77.0.1:8001/hostname inside web)"
echo "a port on loopback, from there and from outside: $(ask 127.0.0.1:8002/hostname) $(ask 10.77.0.1:8002/hostname outside)"

inside peer sh -c 'ip link set lo down; ip address flush lo; echo 1 >/proc/sys/net/ipv4/conf/eth0/route_localnet'
echo "the host's loopback, from the host: $(ask 127.0.0.9:81/cgi-bin/who), from a pod that routes to it: $(ask 127.0.0.9:81/cgi-bin/who inside peer)"
nft flush chain inet coracle guard
echo "without the guard chain: $(ask 127.0.0.9:81/cgi-bin/who inside peer)"

halt
launch
outside python3 -c '
import socket, time
sensor = socket.socket(type=socket.SOCK_DGRAM)
for _ in range(900):
    sensor.sendto(b"reading\n", ("10.77.0.1", 8003))
    time.sleep(0.1)' &
pod late "$IDLE # late" '{"containerPort": 9000, "hostPort": 8003, "protocol": "UDP"}'
echo "after a restart: $(status late .podIP), $(ask 10.77.0.1:8001/hostname outside)"
echo "a UDP flow that began before its pod: $(nsenter --net="/proc/$(pgrep -of '^sh -c trap.*# late')/ns/net" timeout 10 python3 -c '
import socket
listener = socket.socket(type=socket.SOCK_DGRAM)
listener.bind(("", 9000))
print(listener.recv(99).decode())')"

rm manifests/*
gone() { [[ -z $(ip -o link show master coracle0; ls /var/lib/coracle/net/pods) ]]; }
eventually 60 gone
echo "rules left for host ports: $(nft list table inet coracle | grep -c 'dport')"
