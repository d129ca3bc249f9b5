# An application of two tiers. Two pods of `front` serve the box's port 8080, and ask `store`, which counts the
# visits in a claim. The same file runs on a cluster.
apiVersion: v1
kind: Service
metadata: {name: store}
spec:
  selector: {app: store}
  ports: [{port: 80, targetPort: web}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: store}
spec:
  serviceName: store
  selector:
    matchLabels: {app: store}
  volumeClaimTemplates:
  - metadata: {name: data}
    spec:
      accessModes: [ReadWriteOnce]
      resources:
        requests: {storage: 10Mi}
  template:
    metadata:
      labels: {app: store}
    spec:
      containers:
      - name: store
        image: localhost/coracle-busybox:1
        command:
        - sh
        - -c
        - |
          mkdir -p /tmp/cgi-bin
          cat >/tmp/cgi-bin/index.cgi <<'SCRIPT'
          #!/bin/sh
          date >>/data/visits
          printf 'Content-Type: text/plain\r\n\r\n'
          echo "visit $(wc -l </data/visits), counted by $(hostname)"
          SCRIPT
          chmod +x /tmp/cgi-bin/index.cgi
          trap 'exit 0' TERM
          httpd -f -p 8080 -h /tmp & wait
        ports: [{name: web, containerPort: 8080}]
        readinessProbe:
          tcpSocket: {port: web}
        volumeMounts: [{name: data, mountPath: /data}]
---
apiVersion: v1
kind: Service
metadata: {name: front}
spec:
  type: LoadBalancer
  selector: {app: front}
  ports: [{port: 8080, targetPort: web}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: front}
spec:
  replicas: 2
  selector:
    matchLabels: {app: front}
  template:
    metadata:
      labels: {app: front}
    spec:
      containers:
      - name: front
        image: localhost/coracle-busybox:1
        env: [{name: GREETING, value: Hello}]
        command:
        - sh
        - -c
        - |
          mkdir -p /tmp/cgi-bin
          cat >/tmp/cgi-bin/index.cgi <<'SCRIPT'
          #!/bin/sh
          printf 'Content-Type: text/plain\r\n\r\n'
          echo "$GREETING from $(hostname): $(wget -qO- http://store/)"
          SCRIPT
          chmod +x /tmp/cgi-bin/index.cgi
          trap 'exit 0' TERM
          httpd -f -p 8080 -h /tmp & wait
        ports: [{name: web, containerPort: 8080}]
        readinessProbe:
          tcpSocket: {port: web}
