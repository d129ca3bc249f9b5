# An HTTP probe's path and query reach the server as Go writes them, and so do its Host and Accept headers.
cat >server.py <<'PY'
import socket
with socket.create_server(("10.77.0.1", 28446)) as server, open("requests", "ab", buffering=0) as log:
    while True:
        with server.accept()[0] as client:
            first, *lines = client.recv(9000).split(b"\r\n")
            headers = dict(line.split(b": ", 1) for line in lines if b": " in line)
            log.write(b" ".join([headers[b"X-Name"], first.split()[1], headers[b"Host"], headers.get(b"Accept", b"-")]) + b"\n")
            client.send(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
PY
python3 server.py >&2 &
server=$!
containers=
# probe NAME PATH [HEADERS]
probe() {
  containers+="{name: $1, image: '@IMAGE@', command: [sh, -c, \"@IDLE@\"], readinessProbe: {periodSeconds: 1, timeoutSeconds: 20,
    httpGet: {host: 10.77.0.1, port: 28446, path: $(jq -n --arg path "$2" '$path'), httpHeaders: [{name: X-Name, value: $1}, ${3-}]}}},"
}
probe dots '/a/../b/%2e/c%2Fd'
probe escaped '/a b\c|é%2F[0]'
probe query "ready?select='a'&b=%zz|{c}#top"
probe percent '/100%?a=b'
probe origin '//healthz/ready' '{name: Host, value: app.test}, {name: Accept, value: ""}'
apply <<<"{apiVersion: v1, kind: Pod, metadata: {name: probed}, spec: {containers: [$containers]}}"
ready probed
sort -u requests
kill "$server"
