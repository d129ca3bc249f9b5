"""What the benchmark's cold pull takes with plain tools: all layers at once are fetched, checked and written to the disk.

This is no strict floor. The first row leaves inflating out, since the library here is slower than the best.
"""

import gzip
import hashlib
import json
import os
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import images
import report
from workload import push_large_image

ROUNDS = 5
REPOSITORY = f"http://{images.REGISTRY}/v2/large"


def fetch(path: str) -> bytes:
    request = urllib.request.Request(f"{REPOSITORY}/{path}", headers={"Accept": images.FORMS["gzip"][0]})
    with urllib.request.urlopen(request) as answer:
        return bytes(answer.read())


def pull(digests: list[str], inflate: Callable[[str, bytes], bytes]) -> float:
    """In seconds. The files stay until the lab ends, so that no round waits for the removal of another's."""
    def unpack(digest: str) -> None:
        blob = fetch(f"blobs/{digest}")
        hashlib.sha256(blob)
        tar = inflate(digest, blob)
        hashlib.sha256(tar)
        subprocess.run(["tar", "-x", "-C", tempfile.mkdtemp(dir=os.environ["LAB_WORK"])], input=tar, check=True)

    os.sync()
    began = time.time()
    with ThreadPoolExecutor(len(digests)) as pool:
        list(pool.map(unpack, digests))
    os.sync()
    return time.time() - began


def measure() -> None:
    push_large_image()
    digests = [layer["digest"] for layer in json.loads(fetch("manifests/1"))["layers"]]
    tars = {digest: gzip.decompress(fetch(f"blobs/{digest}")) for digest in digests}
    ways: dict[str, Callable[[str, bytes], bytes]] = {
        "Fetched, checked and on the disk": lambda digest, _: tars[digest],
        "The same, and inflated by zlib": lambda _, blob: gzip.decompress(blob)}
    report.table([f"{sum(map(len, tars.values())) >> 20} MiB in {len(tars)} layers, median of {ROUNDS}", "Seconds"],
                 [report.Row(label, [statistics.median(pull(digests, way) for _ in range(ROUNDS))])
                  for label, way in ways.items()])
