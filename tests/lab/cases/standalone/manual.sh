# The completion script works in bash, and there is a manual page with an example for each command.
# beyond-upstream: it has no such commands
# alone: --bare
# shellcheck source=/dev/null
. <("$LAB_NODE" completions bash)
offers() {
  COMP_WORDS=(coracle "$@") COMP_CWORD=$#
  _coracle coracle "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
  echo "$*: ${COMPREPLY[*]}"
}
offers doc
offers images ex
offers reset --k
offers pods -o ''
"$LAB_NODE" completions zsh | head -1
"$LAB_NODE" completions fish | grep -m1 -o 'complete -c coracle'
"$LAB_NODE" man pages
commands=$("$LAB_NODE" --help | awk '/^Commands:/ { listed = 1; next } !NF { listed = 0 } listed && $1 != "help" { print $1 }')
echo "commands: $(grep -cx -e apply -e doctor <<<"$commands") of 2 found; with no page: [$(for command in $commands images-list; do [[ -s pages/coracle-$command.1 ]] || echo "$command"; done)]"
echo "with no example: [$(grep -L Example pages/*)]"
