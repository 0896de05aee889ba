# One program, `regatta`, which is the command line and both servers. It builds for amd64 and arm64 alike.
# To package a prebuilt binary: hack/rootfs.sh BINARY DIRECTORY, and build with --build-context rootfs=DIRECTORY.
ARG BUILDER=docker.io/library/rust:1.100-bookworm

FROM ${BUILDER} AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package regatta && hack/rootfs.sh target/release/regatta /rootfs

FROM scratch AS rootfs
COPY --from=build /rootfs /

FROM scratch
COPY --from=rootfs / /
ENV PATH=/usr/local/bin
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/regatta"]
