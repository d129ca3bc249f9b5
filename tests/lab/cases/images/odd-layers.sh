# Layers with missing parents, names that climb, links as parents, devices and long names come out as on containerd.
python3 - <<'PY'
import tarfile
from images import busybox_layer, entry, folder, hardlink, layer, push, symlink
lower = layer([folder("o", 0o751, uid=7), folder("o/drop", 0o1733, gid=50), folder("o/again"), entry("o/again/old")])
upper = layer([
    entry("o/drop/no-parent-entry"), entry("o/new/deep/leaf"), entry("/o/absolute"), entry("./o/x/../dotted"),
    folder("o/real"), symlink("o/by-link", "/o/real"), entry("o/by-link/through"), hardlink("o/same", "o/by-link/through"),
    entry("o/twice", b"first\n"), entry("o/twice", b"second\n"), entry("o/" + "n" * 200), entry("o/snow-\u2603"),
    entry("o/null", type=tarfile.CHRTYPE, devmajor=1, devminor=3, mode=0o666),
    folder("o/again"), entry("o/again/new"), entry("o/again/.wh..wh..opq")])
push("odd:1", [busybox_layer(), lower, upper])
PY
k run look --image=localhost:5000/odd:1 --restart=Never --command -- \
  sh -c 'find /o | sort | xargs stat -c "%A %u:%g %t:%T %n" | cut -c-60; cat /o/twice; stat -c "%h links" /o/same' >&2
finished look
k logs look
