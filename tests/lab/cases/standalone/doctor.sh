# coracle doctor passes a sound host, changes nothing on it, and names each fault with its mend.
# beyond-upstream: it has no such command
# alone: --bare
# shellcheck source=/dev/null
. "$LAB_HOME/cases/standalone/standalone.bash"
mkdir -p /etc/coracle
# The disk's real use is no concern of this case.
echo '{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, evictionHard: {nodefs.available: 1Mi}}' \
  >/etc/coracle/kubelet.yaml
traces | sort >before
coracle doctor -o json | tee /dev/stderr | jq -c '[.faults, (.checks | map(.check) | unique)]'
coracle doctor >plain
echo "exit $?; changed: [$(traces | sort | diff before -)]"
colours() { grep -c $'\e' | sed 's/^[1-9].*/some/'; }
on_terminal() { TERM=xterm script -qec "$LAB_NODE doctor" /dev/null; }
echo "colours: $(colours <plain) in a file, $(on_terminal | colours) on a terminal, $(NO_COLOR=1 on_terminal | colours) with NO_COLOR"

# spoil CHECK SCRIPT [FLAG...]: the script spoils a mount namespace of its own, which is then examined.
spoil() {
  unshare --mount bash -ec "mount -t tmpfs none /etc/coracle; $2; exec \"\$0\" doctor -o json -- \"\$@\"" "$LAB_NODE" "${@:3}" >found
  echo "== $1: exit $?"
  jq -r --arg check "$1" 'first(.checks[] | select(.check == $check and .status != "ok")) | "\(.status): \(.detail)\n\(.mend)"' found |
    sed -E "s|$PWD/||; s/has [0-9.]+ .?i?B free/has little free/"
}
easy=--eviction-hard='nodefs.available<1Mi'
spoil cgroups 'mount -t tmpfs none /sys/fs/cgroup'
spoil disk 'mount -t tmpfs -o ro none /var/lib'
spoil disk 'mkdir -p /opt/store; mount --bind /opt/store /var/lib'
spoil disk 'mount -t tmpfs -o size=8m none /var/lib; head -c 7500k /dev/zero >/var/lib/big'
spoil access : --anonymous-auth --address=0.0.0.0 "$easy"
spoil DNS 'echo nameserver 127.0.0.53 >stub.conf' --resolv-conf=stub.conf --cluster-dns=192.0.2.53 "$easy"
spoil configuration 'echo "{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, port: many}" >bad.yaml' --config=bad.yaml
spoil settings 'echo "network: {mtu: 1}" >/etc/coracle/config.yaml'
cni='mkdir -p cni; echo "network: {cniConfDir: cni, cniBinDirs: [/absent]}" >/etc/coracle/config.yaml'
spoil 'pod network' "$cni" --kubeconfig=absent.conf
spoil 'pod network' "$cni; echo '{\"name\": \"a\", \"type\": \"ptp\"}' >cni/a.conf"
spoil 'pod network' "$cni; echo '{' >cni/a.conf"
spoil 'API server' : --kubeconfig=absent.conf
python3 -m http.server --bind 127.0.0.1 10248 >&2 &
eventually 30 curl -s http://127.0.0.1:10248/
spoil ports :
kill $!

echo "== with the flags of the node's last start"
"$LAB_NODE" --port=10999 --healthz-port=0 "$easy" 2>node.log &
eventually 30 coracle pods
coracle doctor | grep -E 'configuration|ports'
kill $!
wait
coracle doctor | grep ports

echo "== exit codes"
cp "$LAB_NODE" /opt/coracle
setpriv --reuid=65534 --regid=65534 --clear-groups /opt/coracle doctor 2>&1
echo "not root: $?"
coracle doctor -- --no-such-flag >&2
echo "an unknown flag: $?"
