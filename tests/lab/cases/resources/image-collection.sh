# On a full disk unused images are removed until it is below the low threshold; one that is in use stays.
# beyond-upstream: it looks at the disk only every five minutes
# alone: --no-start --config '{"imageGCHighThresholdPercent": 80, "imageGCLowThresholdPercent": 70, "imageMinimumGCAge": "1s"}'
# timeout: 240
small=/var/lib/coracle
mkdir -p $small
mount -t tmpfs -o size=200m small $small
lab node start
for name in used spare-1 spare-2 spare-3; do
  python3 -c 'import images, sys; images.push_note(sys.argv[1], sys.argv[1], 20 << 20)' "$name:1"
  k run "$name" --image="localhost:5000/$name:1" --command -- sh -c "$IDLE" >&2
  ready "$name"
done
k delete pod spare-{1,2,3} >&2
stored() { "$LAB_NODE" images list | grep -c "/$1"; }
full() { df --output=pcent $small | tr -dc 0-9; }
echo "with room to spare, unused images: $(stored spare)"
head -c "$(($(df --output=avail -k $small | tail -1) - (30 << 10)))K" /dev/zero >$small/ballast
has_room() { (($(full) <= 70)); }
eventually 60 has_room
echo "from 85% to below 70%, unused images: $(stored spare)"
head -c 200M /dev/zero >>$small/ballast
warned() { kubectl get events --field-selector reason=FreeDiskSpaceFailed -o name | grep -q .; }
eventually 60 warned
none_spare() { (($(stored spare) == 0)); }
eventually 60 none_spare
echo "on a disk with no byte left, unused images: $(stored spare), in use: $(stored used)"
echo "its pod: $(k exec used -- cat /note), restarts $(field used '.status.containerStatuses[0].restartCount')"
rm $small/ballast
k run again --image=localhost:5000/spare-1:1 --restart=Never >&2
finished again
echo "with room again: $(k logs again)"
