# For cases that start on the earlier release named by FROM, and go on with the binary under test.
mkdir bin
install "${FROM:?set FROM to the binary of an earlier release}" bin/coracle
new=$LAB_NODE
LAB_NODE=$PWD/bin/coracle
# As a package does it, by a rename.
replace_binary() { install "$new" bin/next && mv bin/next bin/coracle; }
runs_new_binary() { cmp -s "/proc/$(pgrep -xo "$1")/exe" "$new"; }
keeper_is_upgraded() { runs_new_binary coracle-reaper && runs_new_binary coracle-logs; }
# counted: whether standard input is 1, 2, 3 and so on, with nothing missing or repeated.
counted() { awk '$0 != NR { bad = 1 } END { print (bad || NR < 2) ? "broken" : "whole" }'; }
# shellcheck disable=SC2016,SC2034
COUNT='i=0; while :; do i=$((i + 1)); echo $i; sleep 0.1; done'
