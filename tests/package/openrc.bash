# The tarball under OpenRC, set to kill all of a stopped service's processes.
# shellcheck source=tests/package/box.bash
. ./box.bash
mkdir /var/lib/{openrc,unpacked}
for package in openrc librc1 libeinfo1; do dpkg-deb -x "$package"_*.deb /var/lib/openrc; done
cp -a /var/lib/openrc/{bin,sbin,lib,usr/*} /usr
cp -a /var/lib/openrc/etc/. /etc
mkdir -p /etc/insserv.conf.d
touch /etc/insserv.conf
echo 'rc_cgroup_cleanup=yes' >>/etc/rc.conf
# OpenRC has not booted this machine, and must start none of its own services.
find /etc/init.d -mindepth 1 -delete
mkdir -p /run/openrc/{daemons,exclusive,failed,hotplugged,inactive,options,scheduled,started,starting,stopping,tmp,wasinactive}
mkdir -p /etc/runlevels/default
echo default >/run/openrc/softlevel

tar -x -f coracle-*.tar.gz -C /var/lib/unpacked --strip-components=1
/var/lib/unpacked/install
mkdir -p /var/lib/coracle/import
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
