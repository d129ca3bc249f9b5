# A pod whose image is pulled from Docker Hub: sudo target/release/coracle run examples/docker-hub.yaml
apiVersion: v1
kind: Pod
metadata:
  name: hello
spec:
  restartPolicy: Never
  containers:
  - name: hello
    image: busybox:1.37
    command: [sh, -c, 'echo "hello from $(hostname) at $(hostname -i)"']
