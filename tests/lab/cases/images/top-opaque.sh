# An opaque marker at the top of a layer hides nothing, since overlayfs takes no notice of it there.
python3 - <<'PY'
from images import busybox_layer, entry, layer, push
push("top-opaque:1", [busybox_layer(), layer([entry("below")]), layer([entry(".wh..wh..opq"), entry("above")])])
PY
k run look --image=localhost:5000/top-opaque:1 --restart=Never --command -- sh -c 'ls -a / | grep -E "above|below|wh"' >&2
finished look
echo "$(field look .status.phase): $(k logs look | xargs)"
