# `coracle run` exits with its pods' result and names what went wrong; a bad pod holds up no good one.
# beyond-upstream: it has no such command
# alone: --bare
# shellcheck source=/dev/null
. "$LAB_HOME/cases/standalone/standalone.bash"
import_image
traces | sort >before
# try LABEL PATTERN: runs the manifest on standard input, and shows the part of its errors that matches.
try() {
  cat >pods.yaml
  coracle run pods.yaml >printed 2>errors
  echo "$1: exit $?; $(xargs -d'\n' <printed); $(grep -oE "$2" errors | head -1)"
  cat errors >&2
}
good=$(manifest good Never 'echo fine')
manifest bad Never 'printf unfinished; exit 7' | try "failure" 'container main exited with 7'
manifest again OnFailure 'mkdir /work/ran 2>/dev/null && exit 1; echo second' | try "retry" 'error.*'
{ echo "$good"; IMAGE=localhost:1/absent:1 manifest lost Never true; } | try "missing image" 'ErrImagePull: .*absent:1"'
{ echo "$good"; manifest typo Never true 'imagePullPolicy: Sometimes'; } | try "bad field" 'pods.yaml: line .*Sometimes"'
PWD=/dev/null/nowhere manifest homeless Never true | sed 's/nowhere}/nowhere, type: Directory}/' | try "bad volume" 'pod homeless: FailedMount'
{
  echo '{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {colour: green}}'
  echo '--- {apiVersion: v1, kind: Secret, metadata: {name: login}, stringData: {word: tulip}}'
  manifest objects Never "echo \$colour \$word" 'envFrom: [{configMapRef: {name: settings}}, {secretRef: {name: login}}]'
} | sed 's/$/\r/' | try "objects" 'error.*'

manifest server Always "trap 'echo bye; exit 0' TERM; touch /work/up; sleep 86400 & wait" >server.yaml
"$LAB_NODE" run server.yaml >served 2>&1 &
first=$!
eventually 30 test -e up
try "beside another run" 'error.*' <<<"$good"
kill -TERM $first
wait $first
echo "signal: exit $?; $(tail -1 served)"

rm up
"$LAB_NODE" run server.yaml >&2 &
eventually 30 test -e up
kill -KILL $!
wait $!
try "after a killed run" 'error.*' <<<"$good"
echo "left behind: [$(traces | sort | diff before - | grep '^>' | grep -vxE '> /(run/netns|var/(lib/kubelet(/pods)?|log/(pods|containers)))')]"
