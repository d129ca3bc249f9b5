# One renewal of the lease that gets no answer is given up, and made again while the lease still holds.
# beyond-upstream: the result is stated, not recorded, since upstream gives up only after its status period
# alone: --no-start --config '{"nodeLeaseDurationSeconds": 20}'
# shellcheck source=/dev/null
. "$LAB_HOME/cases/faults/api-front.bash"
echo 'stall ^(PUT|PATCH)./apis/coordination 1' >fault
eventually 30 grep -q ^stall requests
renewed() { sed -n '/^stall/,$p' requests | grep -Eq '^pass (PUT|PATCH) /apis/coordination'; }
echo "the lease is renewed before it runs out: $(LAB_SLOW=1 within 14 renewed)"
