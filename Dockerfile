# dreamfleet with CUDA and prebuilt DeepSpeed ops. It builds without a GPU; docs/docker.md explains the arguments.

ARG BASE=debian:bookworm-slim
# Any image or stage with a /usr/local/cuda of torch's CUDA version.
ARG CUDA_TOOLKIT=pypi-toolkit


FROM ${BASE} AS system
# g++ and Python's headers are for torch.compile, the verbs libraries for NCCL over InfiniBand, Open MPI for mpi4py.
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ ibverbs-providers ibverbs-utils libibverbs1 librdmacm1 openmpi-bin \
        python3-dev python3-venv tini \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb \
 && python3 -m venv /opt/venv \
 && useradd --uid 1000 --home-dir /tmp --no-create-home dreamfleet \
 && install -d -m 1777 /data
COPY docker/pip /opt/venv/bin/pip
ENV PATH=/opt/venv/bin:$PATH


FROM system AS pins
ARG EXTRAS=heic,mpi,parquet,tensorboard
ARG TORCH_INDEX_URL=
COPY pyproject.toml constraints.txt docker/pins.py /source/
RUN cd /source && python pins.py /pins --extras "$EXTRAS" --torch-index "$TORCH_INDEX_URL"


FROM system AS torch
ARG TORCH_INDEX_URL=
COPY --from=pins /pins/torch.txt /opt/pins/
RUN --mount=type=secret,id=ca \
    pip install ${TORCH_INDEX_URL:+--extra-index-url "$TORCH_INDEX_URL"} --constraint /opt/pins/torch.txt \
        torch setuptools --upgrade


FROM system AS pypi-toolkit
RUN --mount=type=secret,id=ca \
    pip install --no-deps --target /wheels \
        nvidia-cuda-nvcc==13.0.88 nvidia-cuda-crt==13.0.88 nvidia-nvvm==13.0.88 \
        nvidia-cuda-cccl==13.0.85 nvidia-cuda-runtime==13.0.96 \
 && mv /wheels/nvidia/cu13 /usr/local/cuda \
 && ln -s libcudart.so.13 /usr/local/cuda/lib/libcudart.so

FROM ${CUDA_TOOLKIT} AS toolkit


FROM torch AS ops
COPY --from=pins /pins/ops.txt /opt/pins/
RUN --mount=type=secret,id=ca \
    pip install --constraint /opt/pins/ops.txt ninja \
 && pip download --constraint /opt/pins/ops.txt --no-deps --no-binary deepspeed --dest /source deepspeed
ARG CUDA_ARCHITECTURES=
COPY docker/build_ops.py /source/
RUN --mount=from=toolkit,source=/usr/local/cuda,target=/usr/local/cuda \
    python /source/build_ops.py /source/deepspeed-*.tar.gz /wheels --architectures "$CUDA_ARCHITECTURES"


FROM torch AS libraries
COPY --from=pins /pins/requirements.txt /pins/constraints.txt /opt/pins/
# With neither ninja nor nvcc, nothing can start a compile of DeepSpeed's ops.
RUN --mount=type=secret,id=ca --mount=from=ops,source=/wheels,target=/wheels \
    pip install --constraint /opt/pins/constraints.txt --requirement /opt/pins/requirements.txt \
        /wheels/deepspeed-*.whl nvidia-ml-py==13.620.70 \
 && pip uninstall --yes ninja
RUN --mount=source=docker/check_ops.py,target=/check_ops.py --mount=type=tmpfs,target=/tmp \
    HOME=/tmp python /check_ops.py


FROM libraries
WORKDIR /data
RUN --mount=target=/source,rw pip install --no-index --no-deps --no-build-isolation /source

# USER names a user id that has no entry in /etc/passwd, which torch would otherwise look up.
ENV HOME=/tmp \
    USER=dreamfleet \
    LANG=C.UTF-8 \
    PYTHONUNBUFFERED=1 \
    PYTHONNOUSERSITE=1 \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PATH=$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# The only two folders that are written to. As volumes they stay writable under --read-only.
VOLUME ["/data", "/tmp"]
USER 1000:1000
# The kernel drops any signal for which process 1 has no handler yet, and leaves it the orphans to reap.
ENTRYPOINT ["tini", "--", "dreamfleet"]
CMD ["--help"]

ARG VERSION=
ARG REVISION=
LABEL org.opencontainers.image.title="dreamfleet" \
      org.opencontainers.image.description="DreamBooth fine-tuning of Flux and Stable Diffusion as a cluster job" \
      org.opencontainers.image.version=$VERSION \
      org.opencontainers.image.revision=$REVISION
