name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  FDB_VERSION: 7.3.69
  FDB_OPERATOR_VERSION: v2.33.0
  RUNLOG_TEST_FORBID_SKIPS: "1"
  RUST_VERSION: "1.100"

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - uses: actions/setup-node@v7
        with:
          node-version: 26
      - uses: mamba-org/setup-micromamba@v3
      - name: Install Rust, libclang and promtool
        run: |
          rustup toolchain install "$RUST_VERSION" --profile minimal --component clippy,rustfmt
          rustup default "$RUST_VERSION"
          sudo apt-get update
          sudo apt-get install -y libclang-dev prometheus
      - uses: Swatinem/rust-cache@v2
      - name: Install FoundationDB's official release
        working-directory: ${{ runner.temp }}
        run: |
          for part in clients server; do
            package=foundationdb-${part}_${FDB_VERSION}-1_amd64.deb
            curl --fail --location --retry 3 --remote-name \
              "https://github.com/apple/foundationdb/releases/download/$FDB_VERSION/$package"
            sudo dpkg --install "$package"
          done
          # The tests start their own servers, with the fdbserver on PATH.
          sudo service foundationdb stop
          echo /usr/sbin >>"$GITHUB_PATH"
          /usr/sbin/fdbserver --version
      - name: Download the operator's FoundationDBCluster CRD
        run: |
          curl --fail --location --retry 3 --output "$RUNNER_TEMP/crd.yaml" \
            "https://raw.githubusercontent.com/FoundationDB/fdb-kubernetes-operator/$FDB_OPERATOR_VERSION/config/crd/bases/apps.foundationdb.org_foundationdbclusters.yaml"
      - run: .ci/run --operator-crd="$RUNNER_TEMP/crd.yaml"
      - name: The whole suite on FoundationDB
        # .ci/run installs grpcurl into this directory.
        run: PATH=$PATH:$HOME/.cache/runlog-ci/bin cargo test --locked --features fdb

  install:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - run: rustup default "$RUST_VERSION"
      - run: tests/check-install
      - run: sdk/python/check-install
      - uses: actions/setup-node@v7
        with:
          node-version: 26
      - run: sdk/typescript/check-install

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - name: Complete a run in the image, on the Compose file's FoundationDB
        run: |
          RUNLOG_TOKEN=$(openssl rand -hex 32)
          export RUNLOG_TOKEN
          trap 'docker compose logs' EXIT
          docker compose up --build --detach
          docker compose exec -T -e RUNLOG_TOKEN runlog runlog run hello ping --server 127.0.0.1:7470
