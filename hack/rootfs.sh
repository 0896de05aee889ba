#!/usr/bin/env bash
# Builds the image's root filesystem: the binary, its shared libraries, and the public CA certificates.
# Usage: rootfs.sh BINARY DIRECTORY
set -euo pipefail
binary=$1 root=$2
umask 022

install -D "$binary" "$root/usr/local/bin/${binary##*/}"
# The image has no ld.so.cache, so the loader searches only its default directories. The directory of libc is one of them.
libc_path=$(ldd /bin/sh | awk '$1 ~ /^libc\./ { print $3 }')
for library in $(ldd "$binary" 2>/dev/null | grep -o '/[^ ]*'); do
  case ${library##*/} in
    ld-*) install -D "$library" "$root$library" ;;
    *) install -D "$library" "$root${libc_path%/*}/${library##*/}" ;;
  esac
done
install -D -m 644 /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs/ca-certificates.crt"
echo 'regatta:x:65532:65532::/:' >"$root/etc/passwd"
