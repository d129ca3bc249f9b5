# What both machines of the cluster do. They wait for each other through files in $SHARED.
set -euo pipefail

HERE=$(dirname "${BASH_SOURCE[0]}")
SOCKET=unix:///run/coracle/cri.sock
# The machine has no kernel configuration to inspect, and may be small or have swap.
export IGNORED=SystemVerification,Swap,NumCPU,Mem

say() { echo "[${SECONDS}s] $(hostname): $*"; }
fail() { say "FAILED: $*"; tail -n 30 /var/log/lab/{kubeadm,coracle}.log /var/log/coracle.log 2>/dev/null; exit 1; }
await_file() { until [[ -e $SHARED/$1 ]]; do sleep 0.2; done; }
logged() { "$@" >>/var/log/lab/kubeadm.log 2>&1 || fail "$*"; }

eventually() {
  local deadline=$((SECONDS + 90 * ${LAB_SLOW:-1}))
  until "$@" >/var/log/lab/last-try.log 2>&1; do
    ((SECONDS < deadline)) || fail "$*: $(</var/log/lab/last-try.log)"
    sleep 1
  done
}

# boot NAME N OTHER: becomes 10.77.0.N, with the pod range of the machine 10.77.0.OTHER routed to it.
boot() {
  hostname "$1"
  printf '127.0.0.1 localhost\n10.77.0.1 control\n10.77.0.2 worker\n' >/etc/hosts
  ip link delete eth0
  touch "$SHARED/$1-booted"
  await_file cable
  ip link set lan name eth0 up
  ip address add "10.77.0.$2/24" dev eth0
  ip route add default dev eth0
  ip route add "10.244.$(($3 - 1)).0/24" via "10.77.0.$3"
  echo 1 >/proc/sys/net/ipv4/ip_forward

  mkdir -p /run/bin /var/lib/registry "$SHARED/registry"
  ln -sf "$LAB_NODE" /usr/bin/coracle
  ln -s "$LAB_NODE" /run/bin/kubelet
  ln -s "$HERE/systemctl" /run/bin/systemctl
  ln -s /bin/false /run/bin/modprobe
  PATH=/run/bin:$PATH
  mount --bind "$SHARED/registry" /var/lib/registry
  lab registry start
}

# Resets the machine, and checks that kubeadm could remove every pod while no node ran.
reset() {
  [[ -n $(pod_processes) ]] || fail "no pod runs before the reset"
  logged kubeadm reset --force --cri-socket $SOCKET
  [[ -z $(pod_processes) ]] || fail "processes are left: $(pod_processes)"
  [[ -z $(ip -o link show type veth | grep -v ' eth0@' || true) ]] || fail "links are left: $(ip -o link)"
  ! grep -E ' /(var/lib/kubelet/|run/netns/)' /proc/mounts || fail "mounts are left"
  say "reset left no process, link or mount"
}

pod_processes() { grep -ls kubepods /proc/[0-9]*/cgroup || true; }
