# A pull that takes the disk past the eviction threshold while it runs is stopped, and no pod is evicted for it.
# beyond-upstream: it evicts the pods
# alone: --no-start --config '{"evictionHard": {"imagefs.available": "50%"}}'
store=/var/lib/coracle
mkdir -p $store
mount -t tmpfs -o size=60m small $store
lab node start
k run bystander --image="$IMAGE" -- sh -c "$IDLE" >&2
ready bystander
python3 - <<'PY'
from random import Random
from images import entry, layer, push
quick = [layer([entry(str(n), bytes(4 << 20))]) for n in range(9)]
push("large:1", [*quick, layer([entry("slow", Random(0).randbytes(1 << 20))])])
PY
k run large --image="$(python3 -m front --rate 5000)/large:1" --command -- true >&2
stopped() { k get events --field-selector involvedObject.name=large -o json | grep -q 'too little of the disk'; }
eventually 90 stopped
roomy() { (($(df --output=pcent $store | tail -1 | tr -dc 0-9) < 25)); }
eventually 20 roomy
echo "the pull is stopped and its room is back; the bystander is $(field bystander .status.phase)"
