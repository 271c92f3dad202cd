# syntax=docker/dockerfile:1

# FoundationDB's official client libraries. Each connects only to a cluster of the same minor version.
# runlog links the first and loads the second as an external client, so it survives a cluster upgrade.
ARG FDB_VERSION=7.4.11
ARG FDB_EXTERNAL_VERSION=7.3.81

FROM scratch AS client-amd64
ARG FDB_VERSION FDB_EXTERNAL_VERSION
ADD --chmod=644 https://github.com/apple/foundationdb/releases/download/${FDB_VERSION}/libfdb_c.x86_64.so /libfdb_c.so
ADD --chmod=644 https://github.com/apple/foundationdb/releases/download/${FDB_EXTERNAL_VERSION}/libfdb_c.x86_64.so /libfdb_c_external.so

FROM scratch AS client-arm64
ARG FDB_VERSION FDB_EXTERNAL_VERSION
ADD --chmod=644 https://github.com/apple/foundationdb/releases/download/${FDB_VERSION}/libfdb_c.aarch64.so /libfdb_c.so
ADD --chmod=644 https://github.com/apple/foundationdb/releases/download/${FDB_EXTERNAL_VERSION}/libfdb_c.aarch64.so /libfdb_c_external.so

# hadolint ignore=DL3006
FROM client-${TARGETARCH} AS client

FROM rust:1.100-bookworm AS build
# Package versions are not pinned, because Debian removes old versions from its archive.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends libclang-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=client /libfdb_c.so /usr/lib/
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo install --locked --path server --features fdb --target-dir target --root /out

# A distroless image is not sufficient, because command tools require /bin/sh.
FROM debian:bookworm-slim
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates tini \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 runlog \
    && useradd --uid 10001 --gid 10001 --home-dir /tmp --no-create-home runlog \
    && install -d -o runlog -g runlog /var/lib/runlog
COPY --from=client /libfdb_c.so /usr/lib/
COPY --from=client /libfdb_c_external.so /usr/lib/fdb/multiversion/
ENV FDB_NETWORK_OPTION_EXTERNAL_CLIENT_DIRECTORY=/usr/lib/fdb/multiversion
COPY --from=build /out/bin/runlog /usr/local/bin/
USER 10001:10001
WORKDIR /var/lib/runlog
EXPOSE 7470 7471
# tini reaps orphaned processes of command tools.
ENTRYPOINT ["tini", "--", "runlog"]
CMD ["serve", "--listen", "0.0.0.0:7470"]
