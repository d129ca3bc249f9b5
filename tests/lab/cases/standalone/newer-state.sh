# A node that finds a file of a later release names it and its version, does not start, and changes nothing.
# beyond-upstream: these are coracle's own formats
# alone: --bare
stored() { find /var/lib/coracle /var/lib/kubelet -type f -exec sha256sum {} + -o -print | sort; }
for file in coracle/cpus.json coracle/offline/pods/u1.json coracle/images/index.json kubelet/pods/u1/plugins/coracle/csi/data.json; do
  rm -rf /var/lib/{coracle,kubelet}
  mkdir -p /var/lib/{coracle,kubelet} "$(dirname "/var/lib/$file")"
  echo '{"version": 99, "shape": "new"}' >"/var/lib/$file"
  before=$(stored)
  timeout 30 "$LAB_NODE" 2>said
  echo "$file: exit $?, named: $(grep -c "$file.*version 99" said), changed: [$(diff <(echo "$before") <(stored))]"
done
