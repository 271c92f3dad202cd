name: Release

on:
  push:
    tags: ["v*"]
  # Builds and tests everything, and publishes nothing.
  workflow_dispatch:

permissions:
  contents: read

env:
  RUST_VERSION: "1.100"

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {runner: ubuntu-24.04, platform: manylinux_x86_64, target: x86_64-unknown-linux-gnu}
          - {runner: ubuntu-24.04, platform: musllinux_x86_64, target: x86_64-unknown-linux-musl}
          - {runner: ubuntu-24.04-arm, platform: manylinux_aarch64, target: aarch64-unknown-linux-gnu}
          - {runner: ubuntu-24.04-arm, platform: musllinux_aarch64, target: aarch64-unknown-linux-musl}
          - {runner: macos-15-intel, platform: macosx_x86_64, target: x86_64-apple-darwin}
          - {runner: macos-15, platform: macosx_arm64, target: aarch64-apple-darwin}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 150
    steps:
      - uses: actions/checkout@v7
      - name: Check that the tag is the version
        if: github.ref_type == 'tag'
        run: grep --fixed-strings --line-regexp "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - name: Install Rust
        if: runner.os == 'macOS'
        run: rustup default "$RUST_VERSION"
      # One abi3 wheel serves Python 3.11 and later. Its settings are in sdk/python/pyproject.toml.
      - name: Build the wheel, and run the examples from it
        run: pipx run cibuildwheel==4.4.0 --only "cp311-$PLATFORM" --output-dir dist sdk/python
        env:
          PLATFORM: ${{ matrix.platform }}
      - name: Archive the wheel's executable
        run: |
          unzip -j dist/*.whl '*.data/scripts/runlog'
          chmod +x runlog
          tar -czf "dist/runlog-$TARGET.tar.gz" runlog LICENSE
        env:
          TARGET: ${{ matrix.target }}
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.target }}
          path: dist

  npm:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        include:
          - {runner: ubuntu-24.04, image: manylinux_2_28_x86_64, target: x86_64-unknown-linux-gnu}
          - {runner: ubuntu-24.04-arm, image: manylinux_2_28_aarch64, target: aarch64-unknown-linux-gnu}
          - {runner: macos-15-intel, target: x86_64-apple-darwin}
          - {runner: macos-15, target: aarch64-apple-darwin}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-node@v7
        with:
          node-version: 26
      - name: Check that the tag is the version
        if: github.ref_type == 'tag'
        run: test "$(node --print 'require("./sdk/typescript/package.json").version')" = "${GITHUB_REF_NAME#v}"
      - uses: actions/download-artifact@v8
        with:
          name: ${{ matrix.target }}
          path: dist
      - name: Extract the wheel's executable
        run: tar -xzf dist/*.tar.gz -C dist runlog
      - name: Build the native module on the oldest glibc that Node.js supports
        if: runner.os == 'Linux'
        run: |
          docker run --rm --volume "$PWD:/source" --volume "$(dirname "$(dirname "$(command -v node)")"):/node:ro" \
            --workdir /source "quay.io/pypa/$IMAGE" sh -ec "
            dnf install -y libatomic
            curl --proto =https -sSf https://sh.rustup.rs |
              sh -s -- -y --profile minimal --default-toolchain $RUST_VERSION --component llvm-tools
            PATH=/node/bin:\$HOME/.cargo/bin:\$PATH sdk/typescript/build-with-pgo dist"
          sudo chown -R "$USER" .
        env:
          IMAGE: ${{ matrix.image }}
      - name: Build the native module
        if: runner.os == 'macOS'
        run: |
          rustup default "$RUST_VERSION"
          rustup component add llvm-tools
          sdk/typescript/build-with-pgo dist
      - name: Pack it with the executable, and run the examples
        run: |
          sdk/typescript/check-install dist
          sdk/typescript/pack packages dist
      - uses: actions/upload-artifact@v7
        with:
          name: npm-${{ matrix.runner }}
          path: packages

  publish-npm:
    if: github.event_name == 'push'
    needs: npm
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    # npm trusts this environment, so no token is stored.
    environment: npm
    permissions:
      id-token: write
    steps:
      - uses: actions/setup-node@v7
        with:
          node-version: 26
      - uses: actions/download-artifact@v8
        with:
          pattern: npm-*
          path: packages
      - name: Publish the platforms' packages, and then the one that depends on them
        run: |
          for package in ./packages/*/runlog-{linux,darwin}-*.tgz ./packages/npm-ubuntu-24.04/runlog-[0-9]*.tgz; do
            npm publish "$package"
          done

  publish:
    if: github.event_name == 'push'
    needs: [build, npm]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    # PyPI trusts this environment, so no token is stored.
    environment: pypi
    permissions:
      contents: write
      id-token: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          pattern: "{x86_64,aarch64}-*"
          path: dist
          merge-multiple: true
      - name: Create the GitHub release
        working-directory: dist
        run: |
          sha256sum -- * >../SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes -- * ../SHA256SUMS
          rm -- *.tar.gz
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
      - uses: pypa/gh-action-pypi-publish@release/v1
