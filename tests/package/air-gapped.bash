# The air-gapped example, and with it the tarball under systemd. The guest has no network and no registry.
# shellcheck source=tests/package/box.bash
. ./box.bash

bundle/install 2>/dev/null
eventually is_running ticker
check "the bundle's pod runs, on the tarball's binary" /usr/local/bin/coracle \
  "$(readlink "/proc/$(systemctl show --property=MainPID --value coracle)/exe")"

pid=$(ticker_pid) keeper=$(pgrep -ox coracle-logs)
echo '# edited' >>/etc/coracle/kubelet.yaml
bundle/install 2>/dev/null
keeper_is_new() { [[ /proc/$keeper/exe -ef /usr/local/bin/coracle ]]; }
eventually keeper_is_new
eventually is_running ticker
goes_on "installing it again leaves the pod running" "$pid"
check "and keeps the configuration" '# edited' "$(tail -1 /etc/coracle/kubelet.yaml)"
