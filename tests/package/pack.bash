# The connected side of the air-gapped example: a lab machine with a registry. The argument is the packages' folder.
set -euo pipefail
lab registry start
python3 -c 'import images; images.push_defaults()'
ln -sf "$LAB_NODE" /usr/bin/coracle
cat >/run/ticker.yaml <<'YAML'
apiVersion: v1
kind: Pod
metadata: {name: ticker}
spec:
  containers: [{name: main, image: "localhost:5000/busybox:1", command: [sh, -c, "while sleep 1; do echo tick; done", ticker]}]
YAML
"$LAB_HOME/../../examples/air-gapped/pack" "$1/bundle" "$1"/coracle-*.tar.gz /run/ticker.yaml
