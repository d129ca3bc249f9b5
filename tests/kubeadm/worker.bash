# The machine that joins, by examples/cluster. Its pods are on the built-in network, and no node runs until kubeadm starts one.
# shellcheck source=tests/kubeadm/machine.bash
. "$(dirname "$0")/machine.bash"
boot worker 2 1
example=$HERE/../../examples/cluster
install -D -t /etc/coracle "$example/config.yaml"

await_file join
read -ra join <"$SHARED/join"
logged "$example/join" "${join[@]:2}" --ignore-preflight-errors=$IGNORED
say "kubeadm join is done"
touch "$SHARED/joined"

await_file drained
reset
touch "$SHARED/worker-reset"
# The cable goes with this machine.
await_file control-reset
