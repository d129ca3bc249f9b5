# A second pod's fsGroup does not take a local volume away from the pod that has it. With that pod gone, it does.
# shellcheck source=/dev/null
. "$LAB_HOME/cases/volumes/local-claim.bash"
mkdir tables
echo rows >tables/file
chmod 600 tables/file
local_claim tables
member database tables 2000
ready database
member backup tables 3000
ready backup
echo "with both, the file's group: $(stat -c %g tables/file)"
echo "the first pod reads: $(k exec database -- cat /data/file 2>/dev/null || echo nothing)"
warning() { k get events --field-selector reason=AlreadyMountedVolume -o json | jq -er '.items[0].message'; }
eventually 30 warning
warning | sed "s/$NS/NS/"
k delete pod database backup >&2
unmounted() { ! grep -q "local-volume/$NS-tables" /proc/self/mounts; }
eventually 30 unmounted
member later tables 3000
ready later
echo "alone, the file's group: $(stat -c %g tables/file)"
