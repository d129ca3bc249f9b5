# /etc/coracle/config.yaml: offers each USB serial adapter to pods, as it is plugged in.
hostDevices:
  example.com/serial:
    paths: [/dev/ttyUSB*]
