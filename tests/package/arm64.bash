# Process 1 of the arm64 guest.
[[ $$ == 1 && ${arm64_guest-} ]] || { echo "$0 is for the guest only" >&2; exit 1; }
export PATH=/usr/sbin:/usr/bin:/applets
trap 'busybox poweroff -f' EXIT
set -euo pipefail
mkdir /applets
for applet in $(busybox --list); do busybox ln -s /bin/busybox "/applets/$applet"; done
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t tmpfs run /run
mount -t devtmpfs dev /dev
mkdir /dev/pts
mount -t devpts pts /dev/pts
ln -s /proc/self/fd /dev/fd
ip link set lo up

check() { if [[ $3 == "$2" ]]; then echo "ok   $1"; else echo "FAIL $1: expected '$2', found '$3'"; exit 1; fi; }
eventually() {
  local deadline=$((SECONDS + 180))
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || { echo "FAIL waited in vain for: $*"; tail -n 30 /var/log/node.log; exit 1; }
    sleep 1
  done
}

check "the processor" aarch64 "$(uname -m)"
coracle doctor
examples=/usr/share/coracle/examples
bash $examples/make-image /tmp/busybox.tar
coracle images import /tmp/busybox.tar | cat
check "the example runs" 3 "$(coracle run $examples/web.yaml | grep -c '^\[web/client\]')"

cat >/etc/coracle/manifests/web.yaml <<'YAML'
apiVersion: v1
kind: Pod
metadata: {name: web}
spec:
  containers:
  - name: main
    image: localhost/coracle-busybox:1
    command: [sh, -c, "echo started; uname -m >/tmp/index.html; exec httpd -f -p 80 -h /tmp"]
    ports: [{containerPort: 80, hostPort: 8080}]
    resources: {limits: {memory: 32Mi}}
    securityContext: {seccompProfile: {type: RuntimeDefault}}
YAML
coracle --config=/etc/coracle/kubelet.yaml 2>/var/log/node.log &
eventually wget -qO- http://127.0.0.1:8080/
check "a node's pod answers on its host port" aarch64 "$(wget -qO- http://127.0.0.1:8080/)"
eventually coracle logs web
check "its log" started "$(coracle logs web)"
check "its memory limit, by exec" $((32 << 20)) "$(coracle exec web -- cat /sys/fs/cgroup/memory.max)"
check "its seccomp filter" 1 "$(coracle exec web -- grep -c '^Seccomp:.2' /proc/1/status)"
kill $!
wait $!
coracle reset --yes --grace 1
check "reset ends it" "" "$(pidof httpd)"
echo "arm64: passed"
