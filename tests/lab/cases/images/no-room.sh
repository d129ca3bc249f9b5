# An image that does not fit is refused and leaves nothing; one that fits in place of unused images gets their room.
# beyond-upstream: containerd fills the disk first
# alone: --bare
# shellcheck source=/dev/null
. "$LAB_HOME/cases/node/standalone.bash"
store=/var/lib/coracle/images
mkdir -p $store
mount -t tmpfs -o size=40m small $store
python3 - <<'PY'
from random import Random
from images import busybox_layer, entry, layer, push, push_image
def noise(name, count):
    return [layer([entry(f"{name}{n}", Random(f"{name}{n}").randbytes(2 << 20))]) for n in range(count)]
push_image("large:1", noise("large", 21), {}, form="tar")
push("compressed:1", [layer([entry(str(n), bytes(4 << 20))]) for n in range(12)])
push_image("unused:1", noise("unused", 12), {}, form="tar")
push_image("wanted:1", [busybox_layer(), *noise("wanted", 8)], {}, form="tar")
PY
front=$(python3 -m front --log "$PWD/answers")
for name in large compressed; do
  : >answers
  "$LAB_NODE" images pull "$front/$name:1" 2>said
  cat said >&2
  echo "$name: $(grep -o 'no space left on device' said), layers fetched: $(awk '$2 > 3000' answers | grep -q blobs && echo some || echo none)," \
    "MiB left behind: $(($(du -sk $store | cut -f1) / 1024))"
done
"$LAB_NODE" images pull localhost:5000/unused:1 >&2
configure
sed -i 's/imageGCHighThresholdPercent: 100/imageGCHighThresholdPercent: 99/' kubelet.yaml
launch
IMAGE=localhost:5000/wanted:1 pod app "$IDLE" >&2
echo "stored now: $("$LAB_NODE" images list -o json | jq -c '[.[].tags[]]')"
