# Either half of the keeper is replaced when it dies, and a new binary upgrades every process; the container and its log go on.
# beyond-upstream: a container does not outlive its shim
# alone: --bare
# shellcheck source=/dev/null
. "$LAB_HOME/cases/standalone/standalone.bash"
import_image
mkdir pods bin
mkfifo words
install "$LAB_NODE" bin/coracle
manifest parrot Always 'echo >>/work/runs; while :; do cat /work/words; done' >pods/parrot.yaml
start() {
  bin/coracle --pod-manifest-path="$PWD/pods" --fail-swap-on=false >>/var/log/lab/node.log 2>&1 &
  node=$!
}
logged() { coracle logs parrot | grep -qx "$1"; }
say() { echo "$1" >words; eventually 30 logged "$1"; }
start
say first
for half in logs reaper; do
  before=$(pidof "coracle-$half")
  kill -KILL "$before"
  is_replaced() { pidof "coracle-$half" && [[ $(pidof "coracle-$half") != "$before" ]]; }
  eventually 30 is_replaced
  say "new-$half"
done
echo "an exec under the new reaper: $(coracle exec parrot -- echo works)"

{ cat "$LAB_NODE"; echo newer; } >bin/next
chmod +x bin/next
mv bin/next bin/coracle
kill "$node"
wait "$node"
start
upgraded() { for pid in "$node" $(pidof coracle-reaper coracle-logs); do tail -c 6 "/proc/$pid/exe"; done | grep -acx newer; }
all_upgraded() { (($(upgraded) == 3)); }
(eventually 30 all_upgraded) >&2
echo "processes of the new binary: $(upgraded) of 3"
say upgraded
echo "runs: $(wc -l <runs); the log: $(coracle logs parrot | xargs)"
