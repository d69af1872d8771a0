# For the controller, and for fronts and agents on an engine with another CPU.
# From the repository's root: docker build -f octo-cli/Dockerfile -t octoctl .
ARG BUILDER=rust:1.95-bookworm
ARG BASE=gcr.io/distroless/cc-debian12

FROM ${BUILDER} AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release --package octo-cli --no-default-features --features k8s-latest,docker,https

FROM ${BASE}
COPY --from=build /source/target/release/octoctl /usr/local/bin/octoctl
USER 65534:65534
ENTRYPOINT ["octoctl"]
