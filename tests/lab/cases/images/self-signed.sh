# A registry's self-signed certificate serves as its ca_file, with any key; NO_PROXY takes Go's forms.
# beyond-upstream: containerd is configured in other files
# alone: --bare
mkdir -p /etc/coracle
echo "127.0.0.1 a.own.test b.own.test" >>/etc/hosts
lab registry start
python3 -c 'import images; images.push("app:1", [images.layer([images.entry("a")])])'
pull() { "$LAB_NODE" images pull "$1/app:1" >&2 && echo pulled || echo refused; }
# serve PORT KEY-OPTIONS
serve() {
  openssl req -x509 "${@:2}" -nodes -days 1 -subj /CN=own -addext subjectAltName=DNS:a.own.test -keyout "$1.key" -out "$1.crt"
  jq ".http = {addr: \"127.0.0.1:$1\", tls: {certificate: \"$1.crt\", key: \"$1.key\"}}" /etc/lab-registry.yml >"$1.yml"
  docker-registry serve "$1.yml" >"$1.log" 2>&1 &
  eventually 30 curl -sk "https://a.own.test:$1/v2/"
}
serve 8441 -newkey rsa:2048
serve 8442 -newkey ec -pkeyopt ec_paramgen_curve:secp521r1
for port in 8441 8442; do
  echo "configs: {'*': {tls: {ca_file: $PWD/$port.crt}}}" >/etc/coracle/registries.yaml
  echo "trusting $port: RSA $(pull a.own.test:8441), P-521 $(pull a.own.test:8442), another name $(pull b.own.test:$port)"
done
echo "configs: {'*': {tls: {insecure_skip_verify: true}}}" >/etc/coracle/registries.yaml
for exception in '*.own.test' a.own.test:8441 a.own.test:1; do
  echo "a dead proxy, except $exception: $(HTTPS_PROXY=127.0.0.1:1 NO_PROXY=$exception pull a.own.test:8441)"
done
