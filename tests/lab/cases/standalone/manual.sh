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
grep -l Example pages/* | xargs -n1 basename | LC_ALL=C sort | xargs
echo "with no example: [$(grep -L Example pages/*)]"
