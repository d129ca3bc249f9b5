# coracle doctor asks the API server as the node does, and tells its absence from a refusal.
# since: 1.32, before which a node may read any Node
# beyond-upstream: it has no such command
# alone:
examine() {
  "$LAB_NODE" doctor -o json -- "$@" | tee /dev/stderr |
    jq -r '.checks[] | select(.check | IN("API server", "pod network")) | "\(.status): \(.detail)"' | sed -E 's/:[0-9]{4,5}\/?:.*//'
}
examine
own=$(jq -r '.data.flags.kubeconfig[0]' /var/lib/coracle/last-flags.json)
examine --kubeconfig="$own" --hostname-override=another | tail -1 | cut -c1-46
examine --kubeconfig="$KUBECONFIG" --hostname-override=another | tail -1
examine --kubeconfig=absent --bootstrap-kubeconfig="$own" | tail -1
kubectl config view --raw -o json | jq '.users[0].user = {token: "expired"}' >stale.conf
examine --kubeconfig=stale.conf | tail -1
lab apiserver kill
examine | tail -1
lab apiserver start
