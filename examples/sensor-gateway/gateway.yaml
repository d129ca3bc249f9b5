# Reads lines from a sensor on a serial port, and serves the latest on port 8080 of the host. It needs no cluster.
apiVersion: v1
kind: ConfigMap
metadata:
  name: gateway
data:
  # A change reaches the running pod.
  place: greenhouse
  baud: "9600"
---
apiVersion: v1
kind: Pod
metadata:
  name: gateway
spec:
  containers:
  - name: gateway
    image: localhost/coracle-busybox:1
    command:
    - sh
    - -ec
    - |
      trap 'exit 0' TERM
      exec 3<"$(echo /dev/ttyUSB*)"
      stty "$(cat /settings/baud)" raw -echo <&3
      httpd -p 8080 -h /www
      echo "waiting for readings"
      while read -r reading; do
        echo "$(cat /settings/place): $reading" | tee /www/next
        mv /www/next /www/index.html
      done <&3 &
      wait $!
    ports:
    - {containerPort: 8080, hostPort: 8080}
    resources:
      limits: {example.com/serial: 1, memory: 16Mi}
    securityContext:
      readOnlyRootFilesystem: true
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
      seccompProfile: {type: RuntimeDefault}
    volumeMounts:
    - {name: settings, mountPath: /settings}
    - {name: www, mountPath: /www}
  volumes:
  - {name: settings, configMap: {name: gateway}}
  - {name: www, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
