# The link in /var/log/containers goes with its pod, also where the runtime has forgotten the container.
# beyond-upstream: its runtime keeps its records elsewhere
# alone:
# shellcheck source=/dev/null
. "$LAB_HOME/cases/faults/observe.bash"
# shellcheck source=/dev/null
. "$LAB_HOME/cases/faults/reboot.bash"
links() { find /var/log/containers -name "$1_*" | wc -l; }
unlinked() { (($(links "$1") == 0)); }
for name in early late stays; do
  apply <<YAML
apiVersion: v1
kind: Pod
metadata: {name: $name}
spec: {containers: [{name: main, image: @IMAGE@, command: [sh, -c, "@IDLE@"]}]}
YAML
  ready $name
  echo "$name, running: $(links $name)"
done
power_cut
rm -r /var/lib/coracle/containers/*
k delete pod early --force --grace-period=0 >&2
lab node start
for name in late stays; do eventually 60 k exec $name -- true; done
k delete pod late >&2
for name in early late; do
  soon 20 unlinked $name
  echo "$name, deleted: $(links $name)"
done
echo "stays, links to its current log: $(find /var/log/containers -name 'stays_*' -lname '*/1.log' -xtype f | wc -l)"
