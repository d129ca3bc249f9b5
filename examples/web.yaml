# A web server and its client. They share the pod's network and its IPC namespace.
apiVersion: v1
kind: Pod
metadata:
  name: web
spec:
  restartPolicy: Never
  initContainers:
  # A sidecar: it runs beside the client, and is stopped when the client has finished.
  - name: server
    image: localhost/coracle-busybox:1
    restartPolicy: Always
    command:
    - sh
    - -c
    - |
      echo "hello over the pod's network" >/tmp/index.html
      echo "hello through shared memory" >/dev/shm/note
      readlink /proc/self/ns/ipc >/dev/shm/ipc
      trap 'echo stopping; exit 0' TERM
      echo "listening on port 8080"
      httpd -f -p 8080 -h /tmp & wait
  containers:
  - name: client
    image: localhost/coracle-busybox:1
    command:
    - sh
    - -ec
    - |
      until wget -qO- http://127.0.0.1:8080/ 2>/dev/null; do sleep 0.1; done
      cat /dev/shm/note
      test "$(readlink /proc/self/ns/ipc)" = "$(cat /dev/shm/ipc)"
      echo "we share one IPC namespace"
