# The machine that joins. Its pods are on the built-in network, and no node runs until kubeadm starts one.
# shellcheck source=tests/kubeadm/machine.bash
. "$(dirname "$0")/machine.bash"
boot worker 2 1
mkdir -p /etc/coracle
echo 'network: {builtin: true, noMasquerade: [10.244.0.0/16]}' >/etc/coracle/config.yaml
systemctl start coracle-runtime.socket

await_file join
read -ra join <"$SHARED/join"
logged "${join[@]}" --cri-socket $SOCKET --ignore-preflight-errors=$IGNORED
say "kubeadm join is done"
touch "$SHARED/joined"

await_file drained
reset
touch "$SHARED/worker-reset"
# The cable goes with this machine.
await_file control-reset
