# The install script: what it refuses, and then each format with the real apt and rpm, from a web server and a folder.
# shellcheck source=tests/package/box.bash
. ./box.bash
mount -t tmpfs tmpfs /var/cache
# Debian's rpm keeps its database in the home folder.
export HOME=/run/home TMPDIR=/run/scratch
mkdir -p $HOME $TMPDIR /run/{site,fakes}
ln -s "$PWD" /run/site/good
python3 -m http.server --bind 127.0.0.1 --directory /run/site 8000 2>/dev/null >&2 &
site=http://127.0.0.1:8000
eventually curl -fs $site/good/SHA256SUMS

piped() { curl -fsS $site/good/install-coracle.sh | sh -s -- "$@"; }
installed() { find /usr/bin /usr/local/bin /etc $TMPDIR -maxdepth 1 \( -name coracle -o -name 'tmp.*' \); }
# refused WHAT WORDS ARGUMENT...
refused() {
  local said
  if said=$(piped "${@:3}" 2>&1); then fail "$1 is accepted: $said"; fi
  [[ $said == *"$2"* ]] || fail "$1: $said"
  check "$1 is refused, and leaves nothing" "" "$(installed)"
}
# variant NAME SED: the packages, with an edited list.
variant() {
  mkdir "/run/site/$1"
  ln -s "$PWD"/coracle* "/run/site/$1"
  sed "$2" SHA256SUMS >"/run/site/$1/SHA256SUMS"
}
# pretending PROGRAM OPTION ANSWER COMMAND...
pretending() {
  # shellcheck disable=SC2016
  printf '#!/bin/sh\n[ "$1" = %s ] && echo %s || /usr/bin/%s "$@"\n' "$2" "$3" "$1" | install /dev/stdin "/run/fakes/$1"
  PATH=/run/fakes:$PATH "${@:4}"
  rm "/run/fakes/$1"
}
tarball=$(echo coracle-*.tar.gz)

sha256sum --check --quiet SHA256SUMS
variant damaged ''
rm "/run/site/damaged/$tarball"
head -c 100000 "$tarball" >"/run/site/damaged/$tarball"
refused "a wrong sum" "and SHA256SUMS says" $site/damaged
rm "/run/site/damaged/$tarball"
refused "a missing package" "cannot get $tarball" $site/damaged
refused "a missing list" "cannot get SHA256SUMS" $site/nowhere
refused "a missing folder" "cannot get SHA256SUMS" /run/nowhere
refused "a server that is away" "cannot get SHA256SUMS" http://127.0.0.1:8001
variant climbing 's|  coracle|  ../good/coracle|'
refused "a name with a path" "lists no tarball" $site/climbing
variant twice p
refused "a list of two versions" "more than one" $site/twice
refused "no source" usage
pretending uname -m riscv64 refused "an unknown processor" "no package for the processor riscv64" $site/good
pretending uname -m armv7l refused "armv7" "no package for the processor armv7l" $site/good
pretending getconf LONG_BIT 32 refused "a 32-bit system on a 64-bit kernel" "are 32-bit" $site/good

size=$(wc -c <install-coracle.sh)
said=$(for length in $(seq 1 97 "$size") $(seq $((size - 30)) $((size - 2))); do
  head -c "$length" install-coracle.sh | sh -s -- $site/good 2>/dev/null || true
done)
check "a script that is cut short does nothing" "" "$said$(installed)"

variant both ''
(cd /run/site/both && echo other | tee coracle{_9_arm64.deb,-9-1.aarch64.rpm,-9-linux-arm64.tar.gz} >/dev/null && sha256sum coracle* >SHA256SUMS)
picks() { for format in deb rpm tarball; do piped --dry-run --format $format $site/both; done | cut -d' ' -f1 | xargs; }
check "an arm64 box gets its own packages" "coracle_9_arm64.deb coracle-9-1.aarch64.rpm coracle-9-linux-arm64.tar.gz" \
  "$(pretending uname -m aarch64 picks)$(installed)"

version=$("$LAB_NODE" --version)
mkdir /run/busybox
busybox --install -s /run/busybox
PATH=/run/busybox sh install-coracle.sh $site/good/ >/dev/null
check "a box with only busybox gets the tarball" "$version" "$(/usr/local/bin/coracle --version)"
rm -r /usr/local/bin/coracle /usr/local/lib/systemd/system/coracle* /etc/coracle

# This package stands for the libraries of a box that rpm manages. It provides what this machine's real ones do.
cat >$HOME/glibc.spec <<SPEC
Name: glibc
Version: 2
Release: 1
Summary: libraries
License: none
Provides: /bin/sh rtld(GNU_HASH) $(realpath /usr/lib/*-linux-gnu/{ld-linux*.so.?,lib{c,m,gcc_s,seccomp}.so.?} | grep "$(uname -m)" | /usr/lib/rpm/elfdeps --provides | xargs)
%description
%files
SPEC
rpmbuild --quiet -bb $HOME/glibc.spec
rpm --install $HOME/rpmbuild/RPMS/*/glibc-*.rpm 2>/dev/null
enabled() { find /etc/systemd/system -name coracle.service | wc -l; }
piped $site/good >/dev/null
check "a box of rpm gets the .rpm, and its service is enabled" "coracle $version 1" \
  "$(rpm --query --queryformat '%{name}' --file /usr/bin/coracle) $(/usr/bin/coracle --version) $(enabled)"
echo '# edited' >>/etc/coracle/kubelet.yaml
piped $site/good >/dev/null
check "a second run keeps the configuration and the service" "# edited 1" "$(tail -1 /etc/coracle/kubelet.yaml) $(enabled)"
rpm --install coracle-kubeadm-*.rpm 2>/dev/null
check "kubeadm's .rpm makes it the kubelet" Kubernetes "$(kubelet --version | cut -d' ' -f1)"
rpm --erase coracle coracle-kubeadm 2>/dev/null
rm -r /etc/coracle
check "erasing it disables the service" 0 "$(enabled)$(installed)"

mkdir -p /var/lib/{dpkg/{info,updates,triggers},apt/lists/partial} /var/{cache/apt/archives/partial,log/apt}
cp libraries.status /var/lib/dpkg/status
piped "$PWD" >/run/apt.log 2>&1 || fail "$(</run/apt.log)"
check "a box of dpkg gets the .deb, here from a folder" "coracle: /usr/bin/coracle $version 1" \
  "$(dpkg-query --search /usr/bin/coracle 2>/dev/null) $(/usr/bin/coracle --version) $(enabled)"
