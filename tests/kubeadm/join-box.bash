# A box that has only the binary. It joins from behind a router that does NAT, leaves, and joins from the server's link.
# shellcheck source=tests/kubeadm/machine.bash
. "$(dirname "$0")/machine.bash"
boot box 2 1
rm -r /usr/lib/cni

ip netns add router
router() { ip netns exec router "$@"; }
ip link set eth0 netns router name wan
ip link add eth0 type veth peer name lan netns router
router sh -ec 'ip address add 10.77.0.2/24 dev wan; ip link set wan up
  ip address add 192.168.7.1/24 dev lan; ip link set lan up
  echo 1 >/proc/sys/net/ipv4/ip_forward
  nft "table nat { chain out { type nat hook postrouting priority srcnat; oif wan masquerade; }; }"'
ip address add 192.168.7.2/24 dev eth0
ip link set eth0 up
ip route add default via 192.168.7.1

await_file prepared
read -ra line <"$SHARED/join"
join() {
  coracle "${line[@]:1}" --konnectivity 10.77.0.1:8132 --timeout $((90 * ${LAB_SLOW:-1})) 2>&1 | tee /var/log/lab/join.log ||
    fail "coracle join"
}
leave() {
  logged coracle leave
  [[ -z $(pod_processes) ]] || fail "processes are left: $(pod_processes)"
  [[ $(ip -o link | wc -l) == 2 && ! $(nft list ruleset) =~ coracle|KUBE ]] || fail "the network is left: $(ip -o link; nft list ruleset)"
  [[ ! -e /var/lib/coracle/cluster ]] || fail "the credentials are left"
}
join
grep -q 'vxlan backend cannot cross NAT' /var/log/lab/join.log || fail "join has not warned of NAT"
touch "$SHARED/behind-nat"
await_file nat-done
leave

ip link delete eth0
router ip link set wan netns $$ name eth0
ip address add 10.77.0.2/24 dev eth0
ip link set eth0 up
ip route add default dev eth0
join
! grep NAT /var/log/lab/join.log || fail "join has warned of NAT where there is none"
touch "$SHARED/on-the-link"
await_file link-done
leave
say "leave left no process, link, rule or credential"
touch "$SHARED/box-left"
