#!/bin/sh
# Installs or upgrades coracle from a folder or URL that holds the packages and their SHA256SUMS.
# It picks the package for this box, and checks its sum first.
# The shell runs nothing in these braces until it has read them whole, so a copy that is cut short does nothing.
{
set -eu
export LC_ALL=C

fail() { printf 'install-coracle: %s\n' "$*" >&2; exit 1; }
usage() { echo "usage: install-coracle.sh [--format deb|rpm|tarball] [--dry-run] FOLDER|URL" >&2; exit 2; }
has() { command -v "$1" >/dev/null; }

read_arguments() {
  source='' format='' dry_run=''
  while [ $# -gt 0 ]; do
    case $1 in
      --format) [ $# -gt 1 ] || usage; format=$2; shift ;;
      --dry-run) dry_run=1 ;;
      -*) usage ;;
      *) [ -z "$source" ] || usage; source=$1 ;;
    esac
    shift
  done
  [ -n "$source" ] || usage
}

# Sets Debian's and rpm's names for the processor.
find_processor() {
  [ "$(uname -s)" = Linux ] || fail "coracle needs Linux, and this is $(uname -s)"
  processor=$(uname -m)
  case $processor in
    x86_64) architecture=amd64 ;;
    aarch64) architecture=arm64 ;;
    *) fail "there is no package for the processor $processor, only for x86_64 and aarch64" ;;
  esac
  # 32-bit Raspberry Pi OS boots a 64-bit kernel where it can.
  [ "$(getconf LONG_BIT 2>/dev/null)" != 32 ] ||
    fail "this system's programs are 32-bit, though its kernel is $processor. coracle needs a 64-bit system"
}

# A box may have either tool, so the one that has installed its C library counts.
native_format() {
  if dpkg-query --show libc6 >/dev/null 2>&1; then
    echo deb
  elif rpm --query glibc >/dev/null 2>&1; then
    echo rpm
  else
    echo tarball
  fi
}

# fetch NAME: into the work folder. A local file is copied too, so that what is checked is what is installed.
fetch() {
  from=${source%/}/$1
  case $source in
    http://* | https://*)
      if has curl; then
        curl --fail --silent --show-error --location --globoff --proto-redir "=https,${source%%:*}" \
          --connect-timeout 30 --speed-limit 1 --speed-time 60 --output "$work/$1" "$from"
      elif has wget; then
        # With no time limit, since the wget of Debian's busybox crashes on -T.
        wget -q -O "$work/$1" "$from"
      else
        fail "a URL needs curl or wget"
      fi
      ;;
    *) cp -- "$from" "$work/$1" ;;
  esac || fail "cannot get $1 from $source"
}

# Sets the package's name and its sum, from the list.
pick() {
  version='[0-9][0-9A-Za-z.+~-]*'
  case $format in
    deb) pattern="coracle_${version}_${architecture}[.]deb" ;;
    rpm) pattern="coracle-${version}[.]${processor}[.]rpm" ;;
    tarball) pattern="coracle-$version-linux-${architecture}[.]tar[.]gz" ;;
    *) usage ;;
  esac
  fetch SHA256SUMS
  tr -d '\r' <"$work/SHA256SUMS" | grep -Ex "[0-9a-f]{64} [ *]$pattern" >"$work/picked" ||
    fail "SHA256SUMS of $source lists no $format for $architecture"
  [ "$(wc -l <"$work/picked")" -eq 1 ] || fail "SHA256SUMS of $source lists more than one $format for $architecture"
  read -r listed package <"$work/picked"
  package=${package#\*}
}

check_sum() {
  found=$(sha256sum <"$work/$package")
  found=${found%% *}
  [ "$found" = "$listed" ] || fail "$package has the sum $found, and SHA256SUMS says $listed. Nothing is installed"
}

install_deb() {
  # apt reads the file as a user of its own.
  chmod go+rX "$work" "$work/$package"
  DEBIAN_FRONTEND=noninteractive apt-get install --yes --quiet --reinstall --no-remove \
    -o Dpkg::Options::=--force-confold "$work/$package"
}

install_tarball() {
  mkdir "$work/files"
  tar -x -z -f "$work/$package" -C "$work/files" --strip-components=1
  "$work/files/bin/coracle" --version >/dev/null ||
    fail "the binary does not run here. It needs glibc 2.35 or later, libgcc_s and libseccomp 2.5. Nothing is installed"
  "$work/files/install"
  if [ -d /run/systemd/system ]; then
    echo "To start the node: systemctl daemon-reload && systemctl enable coracle && systemctl restart coracle"
  elif [ -x /sbin/openrc-run ]; then
    echo "To start the node: rc-update add coracle default && rc-service coracle restart"
  fi
}

main() {
  read_arguments "$@"
  find_processor
  [ -n "$dry_run" ] || [ "$(id -u)" = 0 ] || fail "run this as root"
  format=${format:-$(native_format)}
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  trap 'exit 130' HUP INT TERM
  pick
  fetch "$package"
  check_sum
  echo "$package has the right sum."
  [ -z "$dry_run" ] || return 0
  case $format in
    deb) install_deb ;;
    rpm) rpm --upgrade --replacepkgs "$work/$package" ;;
    tarball) install_tarball ;;
  esac
  echo "coracle is installed. 'coracle doctor' checks the box."
}

main "$@" </dev/null
}
