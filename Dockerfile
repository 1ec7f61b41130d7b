# The image of platform=gke. `just image NAME` builds it; EXTRAS=gpu,gcs,eval makes one for GPUs.
FROM python:3.12-slim
ARG EXTRAS=tpu,gcs,eval
COPY pyproject.toml README.md /source/
COPY conf /source/conf
COPY models /source/models
COPY diloco_cli /source/diloco_cli
RUN pip install --no-cache-dir "/source[${EXTRAS}]" && rm -r /source
# Where GKE mounts nvidia-smi.
ENV PATH=${PATH}:/usr/local/nvidia/bin
WORKDIR /work
CMD ["diloco", "--help"]
