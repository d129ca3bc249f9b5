# `coracle check` refuses a manifest that is past a limit, within 10 s of CPU and 1 GB of address space, and says which limit.
# beyond-upstream: it has no such command
# alone: --bare
try() {
  cat >input.yaml
  (ulimit -v 1000000 -t 10; exec "$LAB_NODE" check "${3:-input.yaml}") >/dev/null 2>errors
  echo "$1: exit $?, $(grep -oiE "$2" errors | head -1 | tr '[:upper:]' '[:lower:]')"
  cut -c1-300 errors >&2
}
head -c 11000000 /dev/zero | tr '\0' '#' | try size 'limit of 10 MiB'
try "no end" 'limit of 10 MiB' /dev/zero </dev/null
python3 -c 'print("[" * 100000)' | try nesting 'depth|nest|recursion' | sed -E 's/(depth|nest|recursion)$/too deep/'
python3 -c 'print("a0: &a0 [x, x]", *(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]" for n in range(1, 60)), sep="\n")' | try aliases 'budget|limit' |
  sed -E 's/(budget|limit)$/too many nodes/'
python3 -c 'import json; print(json.dumps({"apiVersion": "v1", "kind": "List", "items": [
  {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"p{n}"}, "spec": {"containers": [{"name": "a", "image": "i"}]}} for n in range(1000)]}))' |
  try "a thousand pods" 'error.*'
