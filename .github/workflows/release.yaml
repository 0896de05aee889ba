# A tag vX.Y.Z publishes the programs, their checksums, a krew manifest, the image and the chart.
name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  build:
    strategy:
      matrix:
        include:
          - {runner: ubuntu-24.04, system: linux, architecture: amd64}
          - {runner: ubuntu-24.04-arm, system: linux, architecture: arm64}
          - {runner: macos-15-intel, system: darwin, architecture: amd64}
          - {runner: macos-15, system: darwin, architecture: arm64}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    permissions:
      contents: read
      packages: write
    env:
      PLATFORM: ${{ matrix.system }}-${{ matrix.architecture }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Build, and check that the tag is the version
        run: |
          rustup default 1.100
          cargo build --release --locked --package regatta
          [ "$(target/release/regatta --version)" = "regatta ${GITHUB_REF_NAME#v}" ]
          tar -czf "regatta-$PLATFORM.tar.gz" LICENSE -C target/release regatta
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ env.PLATFORM }}
          path: regatta-*.tar.gz
      - name: Push the image of this architecture
        if: matrix.system == 'linux'
        env:
          TOKEN: ${{ github.token }}
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$PLATFORM
          hack/rootfs.sh target/release/regatta "$RUNNER_TEMP/rootfs"
          docker build --build-context "rootfs=$RUNNER_TEMP/rootfs" --tag "$image" .
          docker run --rm "$image" --version
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker push "$image"
  publish:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - uses: azure/setup-helm@v4
        with:
          version: v4.2.0
      - name: Publish
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,} version=${GITHUB_REF_NAME#v}
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          docker buildx imagetools create --tag "$image:$version" "$image:$version-linux-amd64" "$image:$version-linux-arm64"
          sed -i "s|^  repository: regatta$|  repository: $image|" charts/regatta/values.yaml
          helm package charts/regatta --version "$version" --app-version "$version" --destination dist
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm push "dist/regatta-$version.tgz" "oci://$image/charts"
          hack/krew-manifest.sh "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" "$GITHUB_REF_NAME" dist >dist/regatta-krew.yaml
          (cd dist && sha256sum regatta-* >SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --notes-file CHANGELOG.md
