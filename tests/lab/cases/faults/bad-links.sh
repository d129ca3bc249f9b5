# A slow pull shows its progress, resumes after a restart and outlasts every timeout, while a watch that stalls is noticed.
# beyond-upstream: it reports no progress
# alone: --config '{"runtimeRequestTimeout": "15s"}'
# timeout: 240
python3 -c 'import images; images.push_note("slow:1", "all of it", ballast=7_500_000)'
k run first --image="$IMAGE" --restart=Never -- true >&2
finished first
k run slow --image="$(python3 -m front --log "$PWD/answers" --rate 100000)/slow:1" --restart=Never >&2
progress() { k get events --field-selector reason=Pulling -o json | grep -oE '[0-9.]+ [KM]iB of [0-9.]+ MiB'; }
eventually 60 progress
echo "progress: $(progress | head -1 | sed -E 's/^\S+ \S+/some/')"
lab node kill
lab node start
began=$SECONDS

# The node's connections go silent, as behind a router that has forgotten them. New ones work.
ports=$(ss -Htnp 'dport = :6443' | grep "pid=$(</run/lab/node)," | awk '{ sub(/.*:/, "", $4); print $4 }' | paste -sd,)
nft -f - <<RULES
table inet silence {
  chain input { type filter hook input priority 0; tcp sport { $ports } counter drop; tcp dport { $ports } drop; }
}
RULES
k run later --image="$IMAGE" --restart=Never -- true >&2
finished later 120
echo "after its watch stalled: $(field later .status.phase), packets were lost: $(nft list table inet silence | grep -c 'packets [1-9]')"

finished slow 120
echo "the slow pull: $(k logs slow), failures $(k get events --field-selector involvedObject.name=slow,reason=Failed -o name | wc -l)"
echo "longer than the 60 s that a link may be silent: $((SECONDS - began > 60))"
echo "the large layer: $(awk '$2 > 2e6 { print "status " $1 ", " ($2 < 7.4e6 ? "the rest" : "whole") }' answers)"
