runtime-endpoint: unix:///run/coracle/cri.sock
image-endpoint: unix:///run/coracle/cri.sock
