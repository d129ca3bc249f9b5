# The file to which the OpenRC service sends the node's log is rotated at its limit, and the log goes on in a new one.
# beyond-upstream: the kubelet leaves its log to others
# alone: --bare
log=/var/log/coracle.log
limit=$((5 << 20))
mkdir pods
truncate -s $((limit - 1)) $log
"$LAB_NODE" --pod-manifest-path="$PWD/pods" --fail-swap-on=false 2>>$log >&2 &
eventually 30 test -s $log.1 -a -s $log
echo "the old file is full: $(($(stat -c %s $log.1) >= limit)); the new one is not: $(($(stat -c %s $log) < limit))"
echo "files: $(echo $log*)"
