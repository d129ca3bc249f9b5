# On a disk with no byte left, pulls and starts fail with the cause, running pods go on, and all recovers when room returns.
# beyond-upstream: containerd's database and the kubelet's checkpoints need room of their own
# alone: --no-start
# timeout: 240
mkdir -p /var/lib/coracle
mount -t tmpfs -o size=60m small /var/lib/coracle
lab node start
PYTHONPATH=$LAB_HOME python3 -c 'import images; images.push_note("later:1", "whole", 5_000_000)'
# start POD IMAGE SCRIPT
start() {
  apply <<YAML
apiVersion: v1
kind: Pod
metadata: {name: $1}
spec:
  nodeName: lab-node
  containers: [{name: main, image: "$2", command: [sh, -c, "$3; @IDLE@"]}]
YAML
}
told() { k get events --field-selector "involvedObject.name=$1" -o json | jq -r '.items[].message' | grep -i 'no space left'; }
start old "$IMAGE" true
ready old
head -c 100000000 /dev/zero >/var/lib/coracle/ballast 2>/dev/null
start starting "$IMAGE" true
start pulling localhost:5000/later:1 'cat /note; wc -c </ballast'
for pod in starting pulling; do
  eventually 60 told $pod
  told $pod >&2
  echo "$pod: $(field $pod .status.phase), and an event names the cause"
done
lab node kill
lab node start
echo "after a restart on the full disk, exec says: $(k exec old -- echo alive)"
rm /var/lib/coracle/ballast
ready starting 120
ready pulling 120
echo "with room again, the image holds: $(k logs pulling | xargs)"
echo "old: $(field old '"\(.status.phase), restarts \(.status.containerStatuses[0].restartCount)"')"
echo "damaged files: $(find /var/lib/coracle -name '*.damaged' | wc -l)"
