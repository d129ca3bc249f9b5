# An exec ends when its output does, so what a background child writes after the command's exit still arrives.
k run idle --image="$IMAGE" --command -- sh -c "$IDLE" >&2
ready idle
k exec idle -- sh -c '(sleep 2; echo late) & echo early; exit 3' 2>/dev/null
echo "exit code: $?"
k exec idle -- sh -c 'sleep 600 >/dev/null 2>&1 & echo detached'
echo "a child that let go of the output goes on: $(k exec idle -- ps | grep -c 'sleep 600$')"
