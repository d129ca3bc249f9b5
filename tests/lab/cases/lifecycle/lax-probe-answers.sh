# An HTTP probe passes on the lax answers of small servers, and fails on one that is cut short or redirects for ever.
cat >server.py <<'PY'
import socket
ANSWERS = {
    "bare-newlines": "HTTP/1.0 200 OK\n\nwell",
    "no-reason": "HTTP/1.1 200\r\nContent-Length: 0\r\n\r\n",
    "spaced-name": "HTTP/1.1 200 OK\r\nServer : box\r\nContent-Length: 0\r\n\r\n",
    "two-words": "HTTP/1.1 200 OK\r\nMade By: box\r\nContent-Length: 0\r\n\r\n",
    "folded": "HTTP/1.1 200 OK\r\nServer: a\r\n box\r\nContent-Length: 0\r\n\r\n",
    "cut-short": "HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\nwell",
    "circle": "HTTP/1.1 302 Found\r\nLocation: /circle\r\nContent-Length: 0\r\n\r\n",
}
with socket.create_server(("10.77.0.1", 28445)) as server:
    while True:
        with server.accept()[0] as client:
            client.send(ANSWERS[client.recv(9000).split()[1][1:].decode()].encode())
PY
python3 server.py >&2 &
server=$!
containers=
for name in bare-newlines no-reason spaced-name two-words folded cut-short circle; do
  containers+="{name: $name, image: '@IMAGE@', command: [sh, -c, \"@IDLE@\"],
    readinessProbe: {httpGet: {host: 10.77.0.1, port: 28445, path: /$name}, periodSeconds: 1, timeoutSeconds: 20}},"
done
apply <<<"{apiVersion: v1, kind: Pod, metadata: {name: probed}, spec: {containers: [$containers]}}"
failed() { k get events --field-selector reason=Unhealthy -o jsonpath='{.items[*].involvedObject.fieldPath}' | grep "{$1}"; }
eventually 90 failed cut-short
eventually 90 failed circle
await probed '[.status.containerStatuses[] | select(.ready)] | length >= 5'
field probed '.status.containerStatuses[] | "\(.name): ready=\(.ready)"'
kill "$server"
