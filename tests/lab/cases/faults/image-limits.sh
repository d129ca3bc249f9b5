# An image or a settings file that is past a limit is refused within 10 s of CPU and 256 MiB of data, by name, and leaves no layer.
# beyond-upstream: it has no such command
# alone: --bare
python3 - <<'PY'
import json
import tarfile
from pathlib import Path

from images import FORMS, OCI, digest, entry, layer

MANIFEST, CONFIG, LAYER = FORMS["tar"]


def put(folder, data, kind, tag=None):
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    Path(f"v2/big/{folder}").mkdir(parents=True, exist_ok=True)
    Path(f"v2/big/{folder}/{tag or digest(data)}").write_bytes(data)
    return {"mediaType": kind, "digest": digest(data), "size": len(data)}


def image(tag, layers, config=None, blob=None, **fields):
    config = {"os": "linux", "architecture": "amd64", "config": config, "rootfs": {"diff_ids": [digest(tar) for tar in layers]}}
    return put("manifests", {"schemaVersion": 2, "config": put("blobs", config, CONFIG), **fields,
                             "layers": [put("blobs", tar, LAYER) | (blob or {}) for tar in layers]}, MANIFEST, tag)


small = layer([entry("a")])
image("manifest", [small], annotations={"a": "a" * (4 << 20)})
image("configuration", [small], config={"Env": ["a" * (4 << 20)]})
nested = image(None, [small])
for tag in [None] * 4 + ["indexes"]:
    nested = put("manifests", {"schemaVersion": 2, "manifests": [nested]}, f"{OCI}.index.v1+json", tag)
image("layers", [layer([entry(str(n))]) for n in range(401)])
image("400-layers", [layer([entry(str(n))]) for n in range(400)])
image("packed-size", [small], blob={"size": (64 << 30) + 1})
huge = tarfile.TarInfo("a")
huge.size = (64 << 30) + 1
image("unpacked-size", [huge.tobuf()])
image("path-length", [layer([entry("/".join(["a" * 200] * 21))])])
image("path-depth", [layer([entry("a/" * 257 + "a")])])
image("extended-header", [layer([entry("a", pax_headers={"comment": "a" * (1 << 20)})])])
image("zstd-window", [b"\x28\xb5\x2f\xfd\x00\x90" + (len(small) << 3 | 1).to_bytes(3, "little") + small])
Path("members.tar").write_bytes(entry("a")[0].tobuf() * 50_001)
Path("v2/index.html").write_text("{}")
PY
busybox httpd -p 127.0.0.1:5000
try() {
  (ulimit -d 262144 -t 10; exec "$LAB_NODE" "${@:2}") >/dev/null 2>errors
  echo "$1: exit $?, $(grep -oE '(the )?limit (of|is) [0-9]+( [KMG]iB| bytes or 256 levels)?' errors | head -1)"
  cut -c1-300 errors >&2
}
for tag in manifest configuration indexes layers {packed,unpacked}-size path-{length,depth} extended-header zstd-window; do
  try "$tag" images pull "localhost:5000/big:$tag"
done
try members images import members.tar
echo "layers left: $(find /var/lib/coracle/images/{l,layers} -mindepth 1 | wc -l)"
try "400 layers" images pull localhost:5000/big:400-layers
mkdir -p /etc/coracle
head -c 1048577 /dev/zero | tr '\0' '#' >/etc/coracle/registries.yaml
try registries.yaml images pull localhost:5000/big:400-layers
yes -- $'---\na: 1' | head -2050 >documents.yaml
try documents check documents.yaml
