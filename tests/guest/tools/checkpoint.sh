# A checkpoint holds a container's memory and changed files, and the container runs on, even if the node is killed meanwhile.
# beyond-upstream: the lab's containerd has no checkpoints
# alone: --bare
# timeout: 300
# shellcheck source=/dev/null disable=SC2016
. "$LAB_HOME/cases/standalone/standalone.bash"
import_image
mkdir pods
# The word is put together in the shell, so that only its memory has it. It also keeps a connection open.
cat >counts <<'SCRIPT'
word=$(echo tnerrucrednu | rev)
echo up; mkdir /made; echo new >/made/file; ln -s /etc/shadow /made/link; rm /bin/yes
nc -l -p 80 -e sleep 600 &
sleep 2; sleep 600 | nc 127.0.0.1 80 &
n=0; while sleep 0.2; do n=$((n + 1)); echo $n "$word" >"/work/$HOSTNAME"; done
SCRIPT
counts='exec sh /work/counts'
manifest plain Always "$counts" 'securityContext: {seccompProfile: {type: RuntimeDefault}}' >pods/plain.yaml
manifest shared Always "$counts" 'tty: true, stdin: true' 'shareProcessNamespace: true' >pods/shared.yaml
manifest outside Always "$counts" '' 'runtimeClassName: crun' >pods/outside.yaml
mkdir -p /etc/coracle
echo "runtimeHandlers: {crun: {path: $(command -v crun)}}" >/etc/coracle/config.yaml

start_node() {
  "$LAB_NODE" --pod-manifest-path="$PWD/pods" --hostname-override=box >>/var/log/node.log 2>&1 &
  node=$!
  eventually 60 coracle exec plain-box -- true
}
checkpoint() { curl -s -X POST --unix-socket /run/coracle/node.sock "http://node/checkpoint/default/$1-box/main"; }
has_counted_past() { read -r count _ <"$1-box" && ((count > $2)); }
runs_on() {
  eventually 30 has_counted_past "$1" 0
  eventually 30 has_counted_past "$1" "$((count + 1))"
  echo "$1 runs on, and has started $(find /var/log/pods/default_"$1"-box_* -name '*.log' | wc -l) time"
}

start_node
for pod in plain shared outside; do
  eventually 60 has_counted_past $pod 2
  checkpoint $pod | tee answer | sed -E 's/[0-9]{4}-..-..T..:..:..Z/TIME/'
  echo
  archive=$(jq -r '.items[0]' answer)
  mkdir $pod
  tar -xf "$archive" -C $pod
  echo "modes: $(stat -c %a "${archive%/*}" "$archive" | xargs)"
  echo "the word is in its pages: $(cat $pod/checkpoint/pages-*.img | grep -aq undercurrent && echo yes)"
  runs_on $pod
done
(cd plain && echo *)
jq -r '[.name, .rootfsImageName] | join(" ")' plain/config.dump | sed -E 's/_[0-9a-f-]{32,}_/_UID_/'
jq -r '.annotations["io.kubernetes.cri.sandbox-name"], (.mounts[] | select(.destination == "/work") | .type)' plain/spec.dump
cat plain/deleted.files && echo
tar -tvf plain/rootfs-diff.tar | grep -E 'made/.|yes' | awk '{ print substr($1, 1, 1), $3, $6, $8 }' | sed 's/ $//' | sort
cut -d' ' -f4 plain/container.log
rm /var/lib/kubelet/checkpoints/*

# CRIU runs tar while the processes are stopped, and this one waits.
printf '#!/bin/sh\ntouch /run/held; while [ -e /run/hold ]; do sleep 0.1; done; [ ! -e /run/fail ] && exec %s "$@"\n' "$(command -v tar)" >/usr/local/sbin/tar
chmod +x /usr/local/sbin/tar
no_criu() { ! pgrep -f 'criu swrk'; }
nothing_left() { [[ -z $(find /var/lib/kubelet/checkpoints /var/lib/coracle/trash -mindepth 1) ]]; }
touch /run/hold
checkpoint plain >/dev/null &
eventually 60 test -e /run/held
echo "stopped meanwhile: $(grep -lE '^State:.t' /proc/[0-9]*/status 2>/dev/null | grep -q . && echo yes)"
kill -KILL "$node"
wait "$node" 2>/dev/null
rm /run/hold
eventually 60 no_criu
runs_on plain
eventually 30 nothing_left
echo "a killed node leaves no archive"

start_node
touch /run/fail
checkpoint plain | grep -o '.*(CRIU failed'
runs_on plain
eventually 30 nothing_left
rm /run/fail
checkpoint plain | jq '.items | length'
