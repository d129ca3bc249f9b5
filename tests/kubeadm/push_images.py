"""Makes the images that kubeadm asks for out of this machine's programs."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import images


def program(name: str, to: str = "") -> bytes:
    """A layer with a program and the libraries that it loads."""
    source = shutil.which(name) or name
    # ldd calls a Go program static even if it names the loader, so another program's list supplies that.
    listed = subprocess.run(["ldd", source, "/bin/true"], capture_output=True, text=True).stdout
    libraries = re.findall(r"(/\S+) \(0x", listed)
    files = {to or f"usr/local/bin/{name}": source} | {path.lstrip("/"): path for path in libraries}
    return images.layer([images.entry(target, Path(path).read_bytes(), mode=0o755) for target, path in files.items()])


def push(reference: str, *layers: bytes, **config: list[str]) -> None:
    images.push_image(reference, list(layers), config, form="tar")


base = images.busybox_layer()
push("busybox:1", base)
# kubeadm pulls the sandbox image, which coracle never runs.
push("pause:3.10.1", base)
push("etcd:3.4.23", base, program("etcd"))
push("coredns:v1.8.4", base, program(os.environ["COREDNS"], "coredns"), Entrypoint=["/coredns"])
push("kube-proxy:v1.34.3", base, program("kube-proxy"), program("nft"))
for part in ("kube-apiserver", "kube-controller-manager", "kube-scheduler"):
    push(f"{part}:v1.34.3", base, program(part))
