# The README's example runs with no cluster, plugins or registry, and leaves the machine as it was.
# beyond-upstream: it has no such command
# alone: --bare
# shellcheck source=/dev/null
. "$LAB_HOME/cases/standalone/standalone.bash"
traces | sort >before
"$EXAMPLES/run" "$LAB_NODE" "$EXAMPLES/web.yaml" >printed
echo "exit code $?"
sort -s -k1,1 printed
echo "left behind: [$(traces | sort | diff before -)$(find /var/lib/coracle 2>/dev/null)]"
