# The README's example serves through both tiers, before and after an update, and leaves the machine as it was.
# beyond-upstream: it needs a cluster for this
# alone: --bare
# shellcheck source=/dev/null
. "$LAB_HOME/cases/standalone/standalone.bash"
traces | sort >before
"$EXAMPLES/try-shop" "$LAB_NODE" >printed
echo "exit code $?"
cat printed >&2
grep visit printed | sed -E 's/front-[a-z0-9-]+/front-POD/'
echo "left behind: [$(traces | sort | diff before -)$(find /var/lib/coracle 2>/dev/null)]"
