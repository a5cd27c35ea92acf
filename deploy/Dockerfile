# From the repository's root: docker build -f deploy/Dockerfile -t pawlgate:0.1.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry,sharing=locked \
    --mount=type=cache,target=/src/target,sharing=locked \
    cargo build --release --locked -p pawlgate \
    && install -s target/release/pawlgate /pawlgate

# It keeps a shell, for `probe` and for commands that read a secret from a file.
FROM debian:bookworm-slim
LABEL org.opencontainers.image.title="Pawlgate" org.opencontainers.image.licenses="Apache-2.0"
RUN groupadd --gid 10001 pawlgate \
    && useradd --no-log-init --uid 10001 --gid 10001 --home-dir /var/lib/pawlgate --shell /usr/sbin/nologin pawlgate \
    && install -d -o 10001 -g 10001 -m 700 /var/lib/pawlgate
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /pawlgate /usr/local/bin/
COPY --chmod=755 deploy/probe /usr/local/bin/
COPY LICENSE /usr/share/doc/pawlgate/
USER 10001:10001
WORKDIR /var/lib/pawlgate
ENV PAWLGATE_DATA=/var/lib/pawlgate
EXPOSE 7400 7401
ENTRYPOINT ["pawlgate"]
CMD ["--help"]
