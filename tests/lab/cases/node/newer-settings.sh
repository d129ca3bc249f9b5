# The log query, /flagz and /statusz, the curves of the HTTPS port, and huge pages that count as used memory.
# beyond-upstream: the last two came after 1.34, and the lab has no journal
# alone: --bare
mkdir bin /var/log/pump
echo 'from a file' >/var/log/pump/pump.log
cat >bin/journalctl <<'SCRIPT'
#!/bin/sh
if [ "$1" = --field ]; then printf 'coracle.service\nssh.service\n'; else printf '[%s]' "$@"; fi
SCRIPT
chmod +x bin/journalctl
cp /proc/meminfo meminfo
mount --bind meminfo /proc/meminfo
cat >config.yaml <<'YAML'
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
enableSystemLogQuery: true
tlsCurvePreferences: [24, 4588]
authentication: {webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
evictionHard: {memory.available: 10Mi}
failSwapOn: false
featureGates: {NodeDeclaredFeatures: true}
defaultPodSysctls: {}
staticPodURLHeader: {Authorization: [hunter2]}
YAML
PATH=$PWD/bin:$PATH "$LAB_NODE" --config config.yaml >&2 &
ask() { curl -s --unix-socket /run/coracle/node.sock "http://node/$1" "${@:2}"; }
eventually 60 curl -sf http://127.0.0.1:10248/healthz
for query in 'kubelet&query=ssh&tailLines=3&pattern=a+b' pump /pump/pump.log absent 'pump&boot=0' 'a%3Bb' /../../etc/passwd 'ssh&boot=1'; do
  echo "$query: $(ask "logs/?query=$query" -w ' %{http_code}' | tr -d '\n')"
done
ask flagz | grep -E '^(manifest-url-header|fail-swap-on):|hunter2'
ask statusz | cut -d: -f1 | grep -E 'Started|Up|version' | paste -sd,
for curve in P-384 X25519; do
  echo "$curve: $(curl -sk --curves $curve -o /dev/null -w '%{http_code}' https://127.0.0.1:10250/healthz)"
done

# All of the memory is now set aside, as far as the node can tell.
sed "s/^Hugetlb:.*/Hugetlb: $(awk '/^MemTotal/ { print $2 }' meminfo) kB/" meminfo >edited
cat edited >meminfo
is_short() { ask events | grep -q EvictionThresholdMet; }
eventually 60 is_short
echo "with huge pages for all memory: EvictionThresholdMet"
