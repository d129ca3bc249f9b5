# coracle images pulls, lists, exports, imports and removes with no node running, and trades archives with containerd.
# beyond-upstream: the kubelet has no such commands
# alone: --bare
store() { "$LAB_NODE" images "$@" 2>&1 | sed -E 's/sha256:[0-9a-f]{64}/DIGEST/g'; }
listed() { "$LAB_NODE" images list -o json | jq -c "$1"; }
lab registry start
python3 -c 'import images; [images.push_note(f"{name}:1", name) for name in ("one", "two")]'
store pull localhost:5000/{one,two}:1
echo "layers of two images on one base: $(find /var/lib/coracle/images/l -mindepth 1 -maxdepth 1 | wc -l)"
store pull localhost:5000/absent:1
store pull lab/Upper
before=$(listed .)
store export -o fetched.tar localhost:5000/{one,two}:1
lab registry kill
store export -o repacked.tar --offline localhost:5000/one:1
store remove localhost:5000/{one,two}:1
echo "left: $(listed length) images, $(find /var/lib/coracle/images -mindepth 2 | wc -l) files"
gzip -c fetched.tar | store import -
echo "the same IDs and digests: $([[ $(listed .) == "$before" ]] && echo true)"
head -c 100000 fetched.tar >cut.tar
store import cut.tar | sed 's/"blobs.*/MEMBER/'
store remove localhost:5000/{one,two}:1 >&2

echo "== a full disk"
mount -t tmpfs -o size=16m none /var/lib/coracle/images
store import fetched.tar >&2
cat /dev/zero >/var/lib/coracle/images/filler
store remove localhost:5000/one:1
umount /var/lib/coracle/images

echo "== containerd"
containerd >containerd.log 2>&1 &
eventually 30 ctr version
ctr -n k8s.io images import fetched.tar >&2 && ctr -n other images import repacked.tar >&2 && echo "it loads both archives"
store import --from-containerd /run/containerd/containerd.sock
echo "the same IDs and digests: $([[ $(listed .) == "$before" ]] && echo true)"
store import --from-containerd /run/containerd/containerd.sock --namespace empty
ctr -n other images export theirs.tar localhost:5000/one:1
store import --pin theirs.tar
listed 'sort_by(.tags)[] | [.tags, .pinned]'
