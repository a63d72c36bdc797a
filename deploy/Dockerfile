# From the repository's root: docker build -f deploy/Dockerfile -t mightyetl .
FROM rust:1.95-trixie AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --release --features full --bin mightyetl

FROM debian:trixie-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libssl3t64 tzdata zlib1g \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --owner 10001 --group 10001 /pipeline
COPY --from=build /src/target/release/mightyetl /usr/local/bin/
USER 10001:10001
# Mount the descriptor here. Its state folder is made beside it.
WORKDIR /pipeline
ENTRYPOINT ["mightyetl"]
CMD ["run", "pipeline.yaml"]
