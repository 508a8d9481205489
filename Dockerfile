# syntax=docker/dockerfile:1

FROM rust:1.95-slim-bookworm AS rust

FROM python:3.11-slim-bookworm AS base
ENV PIP_DISABLE_PIP_VERSION_CHECK=1
# Triton builds its launchers at run time, with gcc and this image's Python headers.
# Debian drops a version once it has a fix, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/lorax
ENV PATH=/opt/lorax/bin:$PATH

FROM base AS wheel
COPY --from=rust /usr/local/cargo /usr/local/cargo
COPY --from=rust /usr/local/rustup /usr/local/rustup
ENV CARGO_HOME=/usr/local/cargo RUSTUP_HOME=/usr/local/rustup PATH=/usr/local/cargo/bin:$PATH
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    MATURIN_PEP517_ARGS='--profile release --locked' pip wheel --no-cache-dir --no-deps --wheel-dir /dist .

FROM base
# PyPI's torch is built for CUDA 13, which needs driver 580. This one runs on 535 and 550 too.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cu128
# torch has a layer of its own, so that a new version of the server is a small push and a small pull. It pins its own
# CUDA libraries, and constraints.txt has those of PyPI's build. The rest comes from PyPI, whatever the index.
RUN --mount=type=bind,source=constraints.txt,target=/src/constraints.txt \
    sed -E '/^nvidia-ml-py/!{/^(cuda|nvidia)-/d}' /src/constraints.txt > /opt/lorax/constraints.txt \
    && pip download --no-cache-dir --constraint /opt/lorax/constraints.txt --no-deps --dest /opt/torch \
        --index-url "$TORCH_INDEX" torch \
    && pip install --no-cache-dir --constraint /opt/lorax/constraints.txt --compile /opt/torch/*.whl \
    && rm -r /opt/torch
RUN --mount=type=bind,from=wheel,source=/dist,target=/dist \
    pip install --no-cache-dir --constraint /opt/lorax/constraints.txt --compile /dist/*.whl \
    && pip check
# Imports are much of the start, and the server's user cannot save bytecode. The base image comes without it.
RUN python3 -m compileall -q -x '/(tests?|site-packages)/' /usr/local/lib/python3.11 \
    && useradd --uid 1000 --user-group --no-create-home --home-dir /tmp lorax \
    && install -d -o 1000 -g 1000 /data

# Requests may name any folder under /data, so the disk cache, through which private adapters pass, is in HOME.
# ADAPTER_ROOT, like any variable, gives way to its flag.
# Under `--user`, torch finds no name for the user but in USER.
ENV LORAX_HOSTNAME=0.0.0.0 \
    PORT=80 \
    ADAPTER_ROOT=/data \
    HUGGINGFACE_HUB_CACHE=/data \
    TRITON_CACHE_DIR=/data/.triton \
    XDG_STATE_HOME=/data/.state \
    HOME=/tmp \
    USER=lorax
# NVIDIA's container runtime reads the first two. GKE mounts the driver at /usr/local/nvidia.
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    PATH=$PATH:/usr/local/nvidia/bin
USER 1000:1000
WORKDIR /data
EXPOSE 80
ENTRYPOINT ["lorax-launcher"]
CMD ["--json-output"]
