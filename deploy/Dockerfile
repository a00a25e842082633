# From the repository's root: docker build -f deploy/Dockerfile -t lorafleet .
# The one image serves on CPUs and on NVIDIA GPUs, alone or as a node of KubeRay.
FROM python:3.11-slim-bookworm

# The compiler stays, since Triton needs one at run time. wget is for health probes.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ redis-server wget \
    && rm -rf /var/lib/apt/lists/*

RUN --mount=type=bind,target=/source,rw --mount=type=cache,target=/root/.cache/pip \
    pip install --constraint /source/constraints.txt /source

RUN useradd --create-home --uid 1000 lorafleet && install -d -o lorafleet /data
USER 1000
WORKDIR /home/lorafleet

# Without this file, `ray start` probes cloud metadata addresses even with statistics off.
RUN echo '{}' > ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled

# GKE mounts the NVIDIA driver here, and tells no linker of it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin

# Downloaded models and the default data folder both go under /data.
ENV HF_HOME=/data/hub XDG_DATA_HOME=/data
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["lorafleet"]
