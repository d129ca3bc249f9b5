# A firewall's reload flushes every nftables table. The built-in network's comes back, also if the node was down then.
# beyond-upstream: upstream has no network of its own
# alone: --bare
# shellcheck source=/dev/null
. "$LAB_HOME/cases/node/standalone.bash"
configure
launch
pod web 'exec httpd -f -p 8080 -h /etc' '{"containerPort": 8080, "hostPort": 8001}' >&2
answer() { eventually 20 curl -fsm 1 http://10.77.0.1:8001/hostname; }
answer >&2
nft flush ruleset
answer >&2 && echo "after a flush: the host port answers"
halt
nft flush ruleset
launch
answer >&2 && echo "after a flush while the node was down: the host port answers"
nft flush ruleset
answer >&2 && echo "after one more: the host port answers"
