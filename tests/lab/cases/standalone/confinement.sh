# From a pod's spec: a user namespace with its volumes, an unmasked /proc, a stop signal, an outside runtime, and seccompDefault.
# beyond-upstream: the lab's containerd has no user namespaces or stop signals
# alone: --bare
# shellcheck source=/dev/null
. "$LAB_HOME/cases/standalone/standalone.bash"
import_image
chmod 755 .
mkdir -p /etc/coracle pods
printf '#!/bin/sh\necho "$@" >>%s/calls\nexec crun "$@"\n' "$PWD" >logged-crun
chmod +x logged-crun
echo "runtimeHandlers: {crun: {path: $PWD/logged-crun}}" >/etc/coracle/config.yaml

# shellcheck disable=SC2016
mapped='read -r inside outside count </proc/self/uid_map; touch /work/made; echo uid=`id -u` owner=`stat -c %u /work/made` count=$count'
{
  manifest first Never "$mapped; echo \$outside >/work/first" '' 'hostUsers: false'
  manifest second Never "$mapped; echo \$outside >/work/second" '' 'hostUsers: false'
  manifest masked Never 'grep -c /proc/sys /proc/mounts | sed s/^[1-9].*/some/'
  manifest unmasked Never 'grep -c /proc/sys /proc/mounts; true' 'securityContext: {procMount: Unmasked}' 'hostUsers: false'
  manifest outside Never 'echo ran' '' 'runtimeClassName: crun'
} | coracle run - | sort
echo "ranges: $(cat first second | sort -u | awk '$1 >= 65536' | wc -l), owner on the host: $(stat -c %u made)"
echo "crun was asked to create: $(grep -cw create calls)"

manifest signalled Always "trap 'echo USR1; exit 0' USR1; touch /work/up; sleep 86400 & wait" 'lifecycle: {stopSignal: SIGUSR1}' >signalled.yaml
"$LAB_NODE" run signalled.yaml &
eventually 30 test -e up
kill -TERM $!
wait

manifest filtered Never 'grep Seccomp: /proc/self/status >/work/default' >pods/filtered.yaml
manifest free Never 'grep Seccomp: /proc/self/status >/work/free' 'securityContext: {seccompProfile: {type: Unconfined}}' >pods/free.yaml
coracle --pod-manifest-path="$PWD/pods" --seccomp-default --runonce
echo "seccompDefault: $(cut -f2 default), unconfined on request: $(cut -f2 free)"
