# How the cases look at what `coracle join` and `coracle leave` did.

coracle() { "$LAB_NODE" "$@"; }
files() { find /etc /run /var/lib /var/log -xdev \( -path /run/kubectl -o -path /run/k3s -o -path /run/etcd -o -path "$PWD" \) -prune -o -print | sort; }

# refused WHAT WORDS SECRET ARGUMENT...: the join must fail with one message that has WORDS, and change nothing.
refused() {
  local before code=0 remarks=()
  before=$(files)
  coracle join "${@:4}" >said 2>errors || code=$?
  cat said errors >&2
  [[ $(wc -l <errors) == 1 ]] && grep -q "$2" errors || remarks+=("it says: $(<errors)")
  ! grep -qF "$3" said errors || remarks+=("it shows the secret")
  [[ $(files) == "$before" ]] || remarks+=("it leaves: $(diff <(echo "$before") <(files) | xargs)")
  echo "$1: exit $code${remarks[*]:+, but ${remarks[*]}}"
}

# killed_after LINES ARGUMENT...: kills a join as soon as it has shown so many steps.
killed_after() {
  mkfifo steps
  "$LAB_NODE" join "${@:2}" >steps &
  grep -m "$1" -v ^warning <steps >&2
  kill -KILL $!
  wait $! || true
  rm steps
}

node_field() { kubectl get node "$1" -o json | jq -rc "$2"; }
node_pid() { pgrep -of "^$LAB_NODE( --|$)"; }
node_is_gone() { ! coracle pods; }
stop_node() { kill "$(node_pid)"; eventually 10 node_is_gone; }
