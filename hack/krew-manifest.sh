#!/usr/bin/env bash
# Prints the krew manifest of a release.
# Usage: krew-manifest.sh REPOSITORY_URL TAG DIRECTORY
# DIRECTORY contains the release's archives, named regatta-SYSTEM-ARCHITECTURE.tar.gz.
set -euo pipefail
usage='usage: krew-manifest.sh REPOSITORY_URL TAG DIRECTORY'
repository_url=${1:?$usage} tag=${2:?$usage} directory=${3:?$usage}

cat <<EOF
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: regatta
spec:
  version: $tag
  homepage: $repository_url
  shortDescription: Propagate applications to many clusters
  description: Joins clusters to a Regatta hub, and plans, explains and controls what is propagated to them.
  platforms:
EOF
for system in linux darwin; do
  for architecture in amd64 arm64; do
    archive=regatta-$system-$architecture.tar.gz
    checksum=$(sha256sum <"$directory/$archive")
    cat <<EOF
    - selector:
        matchLabels: {os: $system, arch: $architecture}
      uri: $repository_url/releases/download/$tag/$archive
      sha256: ${checksum%% *}
      bin: regatta
EOF
  done
done
