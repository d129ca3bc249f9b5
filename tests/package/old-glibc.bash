# The tarball's binary runs the example pod on the older glibc in the folder old-glibc.
# shellcheck source=tests/package/box.bash
. ./box.bash

tar -x -f coracle-*.tar.gz -C /run --strip-components=1
examples=/run/share/coracle/examples
$examples/make-image /run/busybox.tar
# This machine's own programs cannot start on that glibc, so only the static busybox and coracle see it.
cat >/run/on-old-glibc <<'SCRIPT'
set -e
for library in old-glibc/*/sysroot/lib64/ld-linux-x86-64.so.2 old-glibc/*/sysroot/lib64/lib[cm].so.6 old-glibc/lib/libgcc_s.so.1; do
  busybox mount --bind "$library" "/usr/lib/x86_64-linux-gnu/${library##*/}"
done
exec "$@"
SCRIPT
old() { unshare --mount busybox sh /run/on-old-glibc "$@"; }

check "the C library" 2.34 "$(old /usr/lib/x86_64-linux-gnu/libc.so.6 | grep -oP 'release version \K[0-9]+\.[0-9]+')"
old /run/bin/coracle images import /run/busybox.tar >/dev/null
check "the example runs" 3 "$(old /run/bin/coracle run $examples/web.yaml | grep -c '^\[web/client\]')"
