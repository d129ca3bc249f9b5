# A subPath shows the mounts beneath it, and the pod's end leaves them on the host.
# beyond-upstream: upstream binds a subPath without what is mounted in it
# alone: --bare
# shellcheck source=/dev/null
. "$LAB_HOME/cases/standalone/standalone.bash"
import_image
mkdir -p media/disk
mount -t tmpfs -o size=64k disk media/disk
echo film >media/disk/file
manifest viewer Never 'cat /media/disk/file' | sed 's|mountPath: /work|mountPath: /media, subPath: media|' >viewer.yaml
coracle run viewer.yaml
echo "on the host afterwards: $(cat media/disk/file)"
