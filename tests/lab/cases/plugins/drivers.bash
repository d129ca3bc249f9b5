# Runs the programs in tests/lab/drivers, whose wire.py tells how a case watches and holds them.

# driver NAME ARGUMENT...: starts one in the background.
driver() {
  /usr/bin/python3 "$LAB_HOME/drivers/$1.py" "${@:2}" >&2 &
  echo $! >"$1.pid"
}
kill_driver() { kill "$(<"$1.pid")"; }
pod_resources() { /usr/bin/python3 "$LAB_HOME/drivers/pod_resources.py" "$@"; }

called() { grep -q "\"call\": \"$1\"" calls; }
# last METHOD [JQ]: the arguments of its latest call.
last() { jq -cS --arg call "$1" "select(.call == \$call) | del(.call) | ${2:-.}" calls | tail -1; }

# kill_during METHOD COMMAND...: runs the command, and restarts the node while the driver withholds its answer.
kill_during() {
  touch "hold.$1"
  "${@:2}" >&2
  eventually 90 test -e "held.$1"
  lab node kill
  rm "hold.$1"
  : >calls
  lab node start
}

warned() { k get events --field-selector "involvedObject.name=$1,reason=$2" -o json | grep -q "$3"; }
gone() { ! k get pod "$1" && [[ ! -e /var/lib/kubelet/pods/$2 ]]; }
node_field() { kubectl get node lab-node -o json | jq -cS "$1"; }
node_holds() { [[ $(node_field "$1") == true ]]; }
