# The same image as `cargo xtask image` writes. For another architecture, add --platform linux/arm64.
FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release --package holdfast && cp target/*-linux-gnu/release/holdfast /holdfast

FROM scratch
COPY --from=build /holdfast /holdfast
USER 65532:65532
ENTRYPOINT ["/holdfast"]
