# What every part does on its throw-away box. It starts in the folder of the packages, far from the checkout.
set -euo pipefail
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
if grep -qw 'lab_guest=[^ ]*' /proc/cmdline; then
  # The guest's root is an overlay, which cannot hold the upper folders of containers.
  for folder in coracle kubelet; do
    mkdir -p /var/{tmp,lib}/$folder
    mount --bind /var/tmp/$folder /var/lib/$folder
  done
elif [[ -z ${LAB_NODE-} || $(findmnt -no FSTYPE /usr | tail -1) != overlay ]]; then
  echo "$0 installs coracle, and is only for the lab and its guest" >&2
  exit 1
fi
# A machine that is itself a container forbids packages to start services.
rm -f /usr/sbin/policy-rc.d

fail() {
  echo "FAIL $*"
  { journalctl -n 40 --no-pager -u 'coracle*' || tail -n 40 /var/log/coracle.log; coracle pods; } 2>&1
  exit 1
}
trap 'fail "line $LINENO of ${BASH_SOURCE[0]##*/}: $BASH_COMMAND"' ERR

# check WHAT EXPECTED FOUND
check() { if [[ $3 == "$2" ]]; then echo "ok   $1"; else fail "$1: expected '$2', found '$3'"; fi; }

eventually() {
  local deadline=$((SECONDS + 120 * ${LAB_SLOW:-1}))
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || fail "waited in vain for: $*"
    sleep 1
  done
}

# ticker IMAGE: the manifest of a pod that prints a line each second.
ticker() {
  echo "{apiVersion: v1, kind: Pod, metadata: {name: ticker}, spec: {terminationGracePeriodSeconds: 1, containers:
    [{name: main, image: '$1', command: [sh, -c, 'while sleep 1; do echo tick; done', ticker]}]}}"
}
ticker_pid() { pgrep -of '^sh -c .* ticker$' || true; }
ticks() { cat /var/log/pods/*ticker*/main/0.log | wc -l; }
has_ticked_since() { (($(ticks) > $1 + 1)); }
is_running() { coracle pods | grep -E "^default +$1[^ ]* +1/1 +Running +0 "; }

# goes_on WHAT PID: the ticker is still that process, and its log still grows.
goes_on() {
  eventually has_ticked_since "$(ticks)"
  check "$1" "$2" "$(ticker_pid)"
}

# What a node has on the machine.
leftovers() {
  pgrep -a 'coracle|httpd' || true
  ticker_pid
  find /sys/fs/cgroup -type d \( -name 'kubepods*' -o -name 'coracle-*.scope' -o -name coracle \)
  grep -E ' /(var/lib/(kubelet|coracle)/|run/netns|run/coracle)' /proc/mounts || true
  ip -o link | grep -E ' (coracle0|vc)' || true
  nft list ruleset | grep -E 'coracle|KUBE' || true
  find /var/lib/coracle /var/lib/kubelet /var/log/pods /run/coracle -name pki -prune -o ! -type d -print 2>/dev/null || true
}
