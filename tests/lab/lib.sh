# What every case can use. A case runs on the node itself, in its own Kubernetes namespace $NS
# and scratch folder. Only its standard output is compared.

IMAGE=localhost:5000/busybox:1
# A command that idles until it is told to stop.
IDLE="trap 'exit 0' TERM; sleep 86400 & wait"

k() { kubectl --namespace "$NS" "$@"; }

# apply: creates the objects on standard input, with @IMAGE@, @IDLE@ and @NS@ filled in.
apply() {
  local text
  text=$(cat)
  text=${text//@IMAGE@/"$IMAGE"} text=${text//@IDLE@/"$IDLE"} text=${text//@NS@/"$NS"}
  k apply ${LAB_SLOW:+--validate=false} -f - <<<"$text" >&2
}

# field POD JQ: prints a part of the pod's object.
# Waits call it often, and under emulation kubectl takes seconds to start.
field() {
  local pki=/etc/kubernetes/pki
  if [[ ${LAB_SLOW-} ]]; then
    curl -sSf --cacert $pki/ca.crt --cert $pki/admin.crt --key $pki/admin.key "https://127.0.0.1:6443/api/v1/namespaces/$NS/pods/$1"
  else
    k get pod "$1" -o json
  fi | jq -rc "$2"
}

# eventually SECONDS COMMAND...: retries until the command succeeds, or ends the case.
eventually() {
  local deadline=$((SECONDS + $1 * ${LAB_SLOW:-1}))
  until "${@:2}" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || { echo "TIMED OUT: ${*:2}"; exit 1; }
    sleep "$((5 * ${LAB_SLOW:-1}))e-1"
  done
}

holds() { [[ $(field "$1" "$2") == true ]]; }
# await POD JQ [SECONDS]: waits until the expression is true of the pod.
await() { eventually "${3:-90}" holds "$1" "$2"; }
ready() { await "$1" 'any(.status.conditions[]?; .type == "Ready" and .status == "True")' "${2:-90}"; }
finished() { await "$1" '.status.phase | IN("Succeeded", "Failed")' "${2:-90}"; }

# A case that runs with --bare has no control plane.
if [[ -e $KUBECONFIG ]]; then
  kubectl create namespace "$NS" >&2
  eventually 60 k get serviceaccount/default configmap/kube-root-ca.crt
  trap 'k delete pods --all --grace-period=1 --wait=false >&2' EXIT
fi
cd "$(mktemp -d -p /var/lib)" || exit
