# Process 1 of the arm64 guest. The folder /lab holds the lab's authority, and the arguments of the join.
[[ $$ == 1 && ${arm64_guest-} ]] || { echo "$0 is for the guest only" >&2; exit 1; }
export PATH=/usr/sbin:/usr/bin:/applets
trap '(($? == 0)) || tail -n 30 /var/log/*.log || true; busybox poweroff -f' EXIT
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
ip link set eth0 up
ip address add 10.78.0.2/24 dev eth0
ip route add default via 10.78.0.1
echo 'nameserver 10.78.0.1' >/etc/resolv.conf

check() { if [[ $3 == "$2" ]]; then echo "ok   $1"; else echo "FAIL $1: expected '$2', found '$3'"; exit 1; fi; }
eventually() {
  local deadline=$((SECONDS + 180 * LAB_SLOW))
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || { echo "FAIL waited in vain for: $*"; exit 1; }
    sleep 1
  done
}

check "the processor" aarch64 "$(uname -m)"
check "the size of a page" "16 kB" "$(awk '/^KernelPageSize/ {print $2, $3; exit}' /proc/self/smaps)"
eventually ping -c 1 10.77.0.1
echo "The link is up at $(date -u +%T)."
coracle doctor
examples=/usr/share/coracle/examples
bash $examples/make-image /tmp/busybox.tar
coracle images import /tmp/busybox.tar | cat
check "the example runs" 3 "$(coracle run $examples/web.yaml | grep -c '^\[web/client\]')"

echo '{configs: {"10.77.0.1:5443": {tls: {ca_file: /lab/ca.crt}}}}' >/etc/coracle/registries.yaml
image=10.77.0.1:5443/busybox:both
cat >/etc/coracle/manifests/web.yaml <<YAML
apiVersion: v1
kind: Pod
metadata: {name: web}
spec:
  containers:
  - name: main
    image: "$image"
    command: [sh, -c, "echo started; uname -m >/tmp/index.html; exec httpd -f -p 80 -h /tmp"]
    ports: [{containerPort: 80, hostPort: 8081}]
    resources: {limits: {memory: 32Mi}}
    securityContext: {seccompProfile: {type: RuntimeDefault}}
YAML
coracle --config=/etc/coracle/kubelet.yaml 2>/var/log/node.log &
eventually wget -qO- http://127.0.0.1:8081/
check "a pod from the registry's index of two processors answers on its host port" aarch64 "$(wget -qO- http://127.0.0.1:8081/)"
eventually coracle logs web
check "its log" started "$(coracle logs web)"
check "its memory limit, by exec" $((32 << 20)) "$(coracle exec web -- cat /sys/fs/cgroup/memory.max)"
check "its seccomp filter" 1 "$(coracle exec web -- grep -c '^Seccomp:.2' /proc/1/status)"

sed "s|localhost/coracle-busybox:1|$image|" $examples/shop.yaml >/tmp/shop.yaml
coracle apply -f /tmp/shop.yaml --timeout $((5 * LAB_SLOW))m | cat
check "the application answers through its two Services" "visit 1, counted by store-0" \
  "$(wget -qO- http://10.78.0.2:8080/ | sed 's/.*: //')"
kill $!
wait $!
coracle reset --yes --claims --grace 1
check "reset ends the pods" "" "$(pidof httpd)"

rm /etc/coracle/manifests/web.yaml
xargs coracle join --timeout $((300 * LAB_SLOW)) </lab/invitation | cat
echo "guest: has joined"
read -r _
coracle leave | cat
check "leave ends the cluster's pod" "" "$(pidof httpd)"
echo "guest: passed"
