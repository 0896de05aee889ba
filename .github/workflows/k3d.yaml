name: k3d
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  e2e:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install Rust and k3d
        env:
          RELEASE: https://github.com/k3d-io/k3d/releases/download/v5.8.3
        run: |
          rustup default 1.100
          cd "$RUNNER_TEMP"
          curl --fail --silent --show-error --location --remote-name-all "$RELEASE/k3d-linux-amd64" "$RELEASE/checksums.txt"
          grep 'k3d-linux-amd64$' checksums.txt | sed 's|_dist/||' | sha256sum --check
          sudo install k3d-linux-amd64 /usr/local/bin/k3d
      - name: Raise the inotify limits
        run: sudo sysctl -w fs.inotify.max_user_instances=2048 fs.inotify.max_user_watches=524288
      - run: hack/test.sh --k3d
