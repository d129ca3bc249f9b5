#!/usr/bin/env python3
"""Writes the lab's busybox image, as example.test/busybox:1, to a `docker save` archive, for tests with no registry."""

import json
import sys
from pathlib import Path

from images import PATH, busybox_layer, digest, entry, layer


def main() -> None:
    files = busybox_layer()
    config = {"os": "linux", "architecture": "amd64", "config": {"Env": [PATH], "Cmd": ["sh"]},
              "rootfs": {"type": "layers", "diff_ids": [digest(files)]}}
    manifest = [{"Config": "config.json", "RepoTags": ["example.test/busybox:1"], "Layers": ["layer.tar"]}]
    Path(sys.argv[1]).write_bytes(layer([entry("layer.tar", files), entry("config.json", json.dumps(config).encode()),
                                         entry("manifest.json", json.dumps(manifest).encode())]))


if __name__ == "__main__":
    main()
