# The HTTPS port takes each kind of client certificate that its CA has issued, and no other.
pki=/etc/kubernetes/pki
curve=(-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes)
openssl req -x509 "${curve[@]}" -subj /CN=lab-ca -keyout ca.key -out ca.crt
# try LABEL CA-FOLDER DAYS EXTENSIONS [SUBJECT]
try() {
  openssl req "${curve[@]}" -subj "${5:-/O=system:masters/CN=someone}" -keyout key -out request
  printf '%b' "$4" >extensions
  openssl x509 -req -in request -CA "$2/ca.crt" -CAkey "$2/ca.key" -days "$3" ${4:+-extfile extensions} -out crt
  local line="$1:" version
  for version in 1.2 1.3; do
    line+=" $(curl -sk -o /dev/null -w '%{http_code}' --tls-max $version --cert crt --key key https://10.77.0.1:10250/healthz)"
  done
  echo "$line"
}
for kind in "no extensions/" "a client's/extendedKeyUsage=clientAuth" "marked as a CA/basicConstraints=critical,CA:TRUE"; do
  try "${kind%/*}" $pki 1 "${kind#*/}"
  try "  expired" $pki -1 "${kind#*/}"
  try "  from another CA of the same name" . 1 "${kind#*/}"
  try "  without rights" $pki 1 "${kind#*/}" /CN=nobody
done
try "a server's" $pki 1 extendedKeyUsage=serverAuth
try "a server's, marked as a CA" $pki 1 'extendedKeyUsage=serverAuth\nbasicConstraints=CA:TRUE'
