"""k3s's two certificate authorities. Clients are signed by the lab's, which the API server's own certificate is from."""

import subprocess
import tempfile
import time
from pathlib import Path

from api import FOLDER, PKI

CLIENT = PKI / "ca"
SERVER = FOLDER / "server-ca"
SETTINGS = """[ca]
default_ca = own
[own]
database = index
new_certs_dir = .
rand_serial = yes
default_md = sha256
policy = any
[any]
organizationName = optional
commonName = supplied
"""


def sign(signer: Path, subject: str, extensions: str, request: bytes | None = None, seconds: int = 86400) -> bytes:
    """The certificate and its authority. Of `request`, in DER, only the key counts. With none, a new key follows."""
    with tempfile.TemporaryDirectory(dir=FOLDER) as name:
        def openssl(line: str) -> bytes:
            return subprocess.run(["openssl", *line.split()], cwd=name, check=True, capture_output=True).stdout

        def date(offset: int) -> str:
            return time.strftime("%y%m%d%H%M%SZ", time.gmtime(time.time() + offset))

        folder = Path(name)
        for file, text in {"index": "", "key": "", "settings": SETTINGS, "extensions": extensions}.items():
            (folder / file).write_text(text)
        if request:
            (folder / "request.der").write_bytes(request)
            openssl("req -inform der -in request.der -out request")
        else:
            openssl("req -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=any -keyout key -out request")
        leaf = openssl(f"""ca -batch -notext -config settings -cert {signer}.crt -keyfile {signer}.key -in request
            -subj {subject} -extfile extensions -startdate {date(-1)} -enddate {date(seconds)}""")
        return leaf + signer.with_suffix(".crt").read_bytes() + (folder / "key").read_bytes()
