# From the repository's root: docker build -f docker/Dockerfile --target cpu -t branchwise:cpu .
FROM python:3.11-slim-bookworm AS base
# Triton compiles its launchers, and DeepSpeed its helpers, when they are first used.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ bubblewrap \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 branchwise \
    && install -d -o branchwise /state /artifacts /sockets \
    && install -d -o branchwise -m 700 /logins
ENV PATH=/opt/branchwise/bin:$PATH \
    BRANCHWISE_HOME=/state \
    HF_HOME=/state/huggingface \
    NUMBA_CACHE_DIR=/state/numba \
    DO_NOT_TRACK=1 \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI="" \
    PREFECT_SERVER_ANALYTICS_ENABLED=false
WORKDIR /state
EXPOSE 8000
# The first success ends the start period. It is long, so that deploy.start_seconds is what limits a slow start.
HEALTHCHECK --start-period=24h CMD ["branchwise-probe", "http://127.0.0.1:8000/ready"]
CMD ["branchwise", "serve", "serve.host=0.0.0.0"]

# The default build of torch brings the CUDA libraries, so the host supplies only the driver.
FROM base AS cuda
RUN --mount=target=/source sh /source/docker/install.sh /opt/branchwise
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER branchwise

FROM base AS cpu
RUN --mount=target=/source sh /source/docker/install.sh /opt/branchwise --index-url https://download.pytorch.org/whl/cpu
USER branchwise
