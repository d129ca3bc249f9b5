# The tarball under OpenRC, set to kill all of a stopped service's processes.
# shellcheck source=tests/package/guest.bash
. ./guest.bash
for package in openrc librc1 libeinfo1; do dpkg-deb --fsys-tarfile "$package"_*.deb | tar -x --keep-directory-symlink -C /; done
echo 'rc_cgroup_cleanup=yes' >>/etc/rc.conf
# The guest has booted by other means, and the services that the machine itself has stay out of it.
find /etc/init.d -mindepth 1 ! -name cgroups -delete
mkdir -p /run/openrc /etc/runlevels/default
echo default >/run/openrc/softlevel

mkdir unpacked
tar -x -f coracle-*.tar.gz -C unpacked --strip-components=1
unpacked/install
mkdir /var/lib/coracle/import
/usr/local/share/coracle/examples/make-image /var/lib/coracle/import/busybox.tar
ticker localhost/coracle-busybox:1 >/etc/coracle/manifests/ticker.yaml
rc-update add coracle default >/dev/null
rc-service coracle start >/dev/null
eventually is_running ticker
pid=$(ticker_pid)
node_pid() { pgrep -xf '/usr/local/bin/coracle --config=/etc/coracle/kubelet.yaml' || true; }

node=$(node_pid)
rc-service coracle reload >/dev/null
goes_on "a reload leaves pods running" "$pid"
check "and the node too" "$node" "$(node_pid)"
kill -KILL "$node"
eventually is_running ticker
goes_on "a killed node is started again" "$pid"

rc-service coracle stop >/dev/null
check "a stop ends the node" "" "$(node_pid)"
goes_on "and leaves pods running" "$pid"
coracle reset --yes --grace 1 >/dev/null
check "reset leaves only the user's archive" /var/lib/coracle/import/busybox.tar "$(leftovers)"
