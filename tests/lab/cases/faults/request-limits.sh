# A node with 512 MiB of data and 60 s of CPU refuses each request that is past a limit, and goes on serving.
# beyond-upstream: its limits are others, or none
# alone: --bare
# shellcheck source=/dev/null
. "$LAB_HOME/cases/node/standalone.bash"
configure 'readOnlyPort: 10255'
launch
pod idle "$IDLE"
prlimit --pid "${daemon:?}" --data=$((512 << 20)) --cpu=60
python3 - <<'PY'
import resource
import select
import socket
import ssl
import struct
import zlib

resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
socket.setdefaulttimeout(20)
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
POD = "default/idle-lab-node"
SPDY = "Connection: Upgrade\r\nUpgrade: SPDY/3.1\r\nX-Stream-Protocol-Version: portforward.k8s.io\r\n"
WEBSOCKET = ("Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
             f"Sec-WebSocket-Key: {'A' * 22}==\r\nSec-WebSocket-Protocol: v4.channel.k8s.io\r\n")


def ask(line, headers="", body=b""):
    """The answer's status, and the connection after its head."""
    port = tls.wrap_socket(socket.create_connection(("127.0.0.1", 10250))).makefile("rwb")
    port.write(f"{line} HTTP/1.1\r\nHost: node\r\n{headers}\r\n".encode() + body)
    port.flush()
    status = port.readline().split()[1].decode()
    while port.readline().strip():
        pass
    return status, port


def ending(port, data):
    port.write(data)
    port.flush()
    try:
        port.read()
    except ConnectionResetError:
        pass
    return "the connection is closed"


def control(kind, body):
    return struct.pack(">HHI", 0x8003, kind, len(body)) + body


for size in (120, 129):
    print(f"a head of {size} KiB:", ask("GET /healthz", f"Long: {'a' * (size << 10)}\r\n")[0])
print("a body of 65 KiB:", ask(f"POST /run/{POD}/main", f"Content-Type: application/x-www-form-urlencoded\r\nContent-Length: {65 << 10}\r\n", b"a" * (65 << 10))[0])
for count in (100, 101):
    print(f"{count} ports:", ask(f"GET /portForward/{POD}?port={','.join(['80'] * count)}", WEBSOCKET)[0])

status, port = ask(f"GET /exec/{POD}/main?command=cat&input=1&output=1", WEBSOCKET)
print(f"a WebSocket message over 4 MiB: {status},", ending(port, struct.pack(">BBQI", 0x82, 0xff, (4 << 20) + 1, 0)))
status, port = ask(f"POST /portForward/{POD}", SPDY)
print(f"a control frame over 16 KiB: {status},", ending(port, control(1, bytes((16 << 10) + 1))[:8]))

status, port = ask(f"POST /portForward/{POD}", SPDY)
packer, answers = zlib.compressobj(), []
for number in range(1025):
    block = struct.pack(">II9sI4s", 1, 9, b"requestid", 4, b"%04d" % number)
    port.write(control(1, struct.pack(">IIH", 2 * number + 1, 0, 0) + packer.compress(block) + packer.flush(zlib.Z_SYNC_FLUSH)))
    port.flush()
    _, kind, length = struct.unpack(">HHI", port.read(8))
    answers.append(kind)
    port.read(length & 0xffffff)
print(f"1,025 streams: {answers.count(2)} accepted, {answers.count(3)} refused")


def client():
    port = socket.create_connection(("127.0.0.1", 10255))
    port.sendall(b"GET /healthz HTTP/1.1\r\nHost: node\r\n\r\n")
    return port


clients = [(port := client(), port.recv(999)) for _ in range(1024)]
extra, waits = client(), select.poll()
waits.register(extra, select.POLLIN)
print(f"{sum(b' 200 ' in answer for _, answer in clients)} connections are served, and one more waits: {not waits.poll(500)}")
print("another port meanwhile:", ask("GET /healthz")[0])
clients[0][0].close()
print("when one closes:", extra.recv(999).split()[1].decode())
PY
echo "the pod goes on: restarts $(status idle '.containerStatuses[0].restartCount')"
