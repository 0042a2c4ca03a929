# gpuvae with RAPIDS and DALI, for Linux x86-64. This image has been linted, but never built.
#
#     docker build --tag gpuvae .
#     docker save --output gpuvae.tar gpuvae
#     apptainer build gpuvae.sif docker-archive:gpuvae.tar
#     apptainer run --nv gpuvae.sif BIDS_DIR OUTPUT_DIR group --target age
#
# CUDA 13 comes in the wheels, so the host needs only its NVIDIA driver. Without a GPU, the image
# runs on the CPU. With `docker run`, add --gpus all --user "$(id -u):$(id -g)".

# cuML and cuDF have no build for Python 3.15.
FROM python:3.14-slim-trixie

# torch.compile calls gcc for Triton's launchers, and g++ for CPU kernels.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# The dependencies are a layer of their own, which a change of the source does not rebuild.
# torch 2.16 and cuML require different cuBLAS versions. The image is read-only under Apptainer,
# so bytecode is compiled now.
WORKDIR /opt/gpuvae/source
COPY pyproject.toml ./
RUN pip install --no-cache-dir "uv>=0.9" \
    && uv venv --no-cache /opt/gpuvae/venv \
    && uv pip install --no-cache --compile-bytecode --python /opt/gpuvae/venv \
        --requirements pyproject.toml --extra dali --extra rapids "torch==2.15.*"

COPY README.md ./
COPY gpuvae gpuvae
COPY pipelines/container-launcher.sh /usr/local/bin/gpuvae-bids
RUN uv pip install --no-cache --compile-bytecode --python /opt/gpuvae/venv --no-deps . \
    && chmod 755 /usr/local/bin/gpuvae-bids \
    && ln --symbolic gpuvae-bids /usr/local/bin/gpuvae \
    && ln --symbolic gpuvae-bids /usr/local/bin/torchrun

# Apptainer passes on the host's variables, and a compiler that they name is not in the image.
ENV CC=gcc \
    CXX=g++ \
    GPUVAE_VENV=/opt/gpuvae/venv \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65534:65534
WORKDIR /tmp
RUN gpuvae-bids --version
ENTRYPOINT ["gpuvae-bids"]
