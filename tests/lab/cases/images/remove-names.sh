# coracle images remove takes one name alone, and spares what a pod uses unless it is forced.
# beyond-upstream: the kubelet has no such command
# alone: --bare
# shellcheck source=/dev/null
. "$LAB_HOME/cases/node/standalone.bash"
python3 -c 'import images; [images.push(name, [images.busybox_layer()]) for name in ("busybox:2", "busybox:3")]'
remove() {
  "$LAB_NODE" images remove "$@" 2>&1 | sed -E 's/(sha256:)?[0-9a-f]{13,}/ID/g; s,localhost:5000/,,g'
  echo "  left: $("$LAB_NODE" images list -o json | jq -c '[.[].tags[] | ltrimstr("localhost:5000/")]')"
}
"$LAB_NODE" images pull localhost:5000/busybox:{1,2,3} >&2
configure
launch
pod web "$IDLE" >&2
remove localhost:5000/busybox:2
remove localhost:5000/busybox:{3,1}
remove "$("$LAB_NODE" images list -o json | jq -r '.[0].id')"
halt
remove localhost:5000/busybox:1
remove --force localhost:5000/busybox:{1,3}
