# A host that lacks something gets an error that names it.
# beyond-upstream: it has no such command
# alone: --bare
# shellcheck source=/dev/null
. "$LAB_HOME/cases/standalone/standalone.bash"
manifest plain Never true >plain.yaml
# try LABEL PATTERN SCRIPT: the script spoils a mount namespace of its own, in which the pod is then run.
try() {
  unshare --mount bash -ec "$3; \"\$0\" images import image.tar; \"\$0\" run plain.yaml" "$LAB_NODE" >errors 2>&1
  echo "$1: exit $?, $(grep ^error errors | grep -oE "$2" | head -1)"
  cat errors >&2
}
"$EXAMPLES/make-image" image.tar
try "no cgroups" cgroup 'mount -t tmpfs none /sys/fs/cgroup'
# The lab's /opt is an overlay, which cannot hold the upper folder of another.
try "no place for an overlay" overlay 'mkdir -p /opt/store /var/lib/coracle; mount --bind /opt/store /var/lib/coracle'
cp "$LAB_NODE" /opt/coracle
setpriv --reuid=65534 --regid=65534 --clear-groups /opt/coracle run /opt/plain.yaml 2>&1
cp plain.yaml /opt
setpriv --reuid=65534 --regid=65534 --clear-groups /opt/coracle run /opt/plain.yaml 2>&1
