# A volume that its driver refused for good holds up no deletion, a lost mount is made again, and a shutdown waits for unmounts.
# beyond-upstream: it starts a container on a mount that has gone, and takes no SIGPWR
# alone: --config '{"shutdownGracePeriod": "120s", "shutdownGracePeriodCriticalPods": "10s"}'
# shellcheck source=/dev/null
. "$LAB_HOME/cases/plugins/support.bash"
shelf
for name in unstaged unpublished store; do claim $name; done
undone() { jq -r '.call | select(startswith("NodeUn"))' calls | sort -u | xargs; }
# refused POD METHOD: deletes the pod once the method has refused its volume.
refused() {
  : >calls
  echo INVALID_ARGUMENT | tee "fail.$2" fail.NodeUn{publish,stage}Volume >/dev/null
  [[ $2 == NodeStageVolume ]] || rm fail.NodeUnstageVolume
  user "$1"
  eventually 60 called "$2"
  k delete pod "$1" --timeout="$((30 * ${LAB_SLOW:-1}))s" >&2 && echo "refused by $2: deleted, with [$(undone)]"
  rm fail.*
}
refused unstaged NodeStageVolume
refused unpublished NodePublishVolume

user store "echo run >>/data/runs; until [ -e /data/stay ]; do [ ! -e /data/quit ] || exit; sleep 0.2; done"
eventually 60 test -s data/store/runs
umount "/var/lib/kubelet/pods/$(field store .metadata.uid)/volumes/kubernetes.io~csi/store/mount"
touch data/store/quit
await store '.status.containerStatuses[0].restartCount > 0'
touch data/store/stay
eventually 30 sh -c 'sed -n 2p data/store/runs | grep -q run'
echo "after an unmount behind the node's back, the next run writes to the volume"

k run critical --image="$IMAGE" --overrides='{"spec": {"priorityClassName": "system-node-critical"}}' --command -- sh -c "$IDLE" >&2
ready critical
touch hold.NodeUnpublishVolume
kill -PWR "$(</run/lab/node)"
eventually 60 test -e held.NodeUnpublishVolume
sleep 2
echo "at a shutdown, while a volume is being unmounted, the critical pod is $(field critical .status.phase)"
rm hold.NodeUnpublishVolume
finished critical
echo "then it stops, with $(grep -c 'kubernetes.io.csi' /proc/self/mounts) volumes mounted"
