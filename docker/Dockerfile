# From the repository's root: docker build -f docker/Dockerfile -t triton-letterbox .
# For CUDA 13, add --build-arg CUDA=13. BASE_IMAGE names another Triton image with that CUDA.
ARG CUDA=12
ARG BASE_IMAGE=cuda${CUDA}

# 25.07 is the last Triton image with CUDA 12.
FROM nvcr.io/nvidia/tritonserver:25.07-py3 AS cuda12
FROM nvcr.io/nvidia/tritonserver:26.07-py3 AS cuda13

# By default it names a stage above, and needs no tag.
# hadolint ignore=DL3006
FROM ${BASE_IMAGE}
ARG CUDA

# In a virtual environment, pip can use the image's packages but cannot uninstall them. It must not
# see DALI's folder on PYTHONPATH, or it would take DALI's older codecs for ours. numpy keeps the
# version that the image was built for. Triton's Python backend uses the first python3 on the PATH.
# ONNX Runtime comes without its extra, whose cuDNN and cuBLAS are 1 GB or more and are in the image.
ENV PATH=/opt/triton-letterbox/bin:${PATH}
RUN --mount=type=bind,target=/source \
    unset PYTHONPATH \
    && runtime=$([ "${CUDA}" = 12 ] && echo '>=1.23,<1.27' || echo '>=1.28') \
    && python3 -m venv --system-site-packages --without-pip /opt/triton-letterbox \
    && /opt/triton-letterbox/bin/python3 -m pip install --no-cache-dir "/source[cu${CUDA}]" \
        "onnx>=1.17" "onnxruntime-gpu${runtime}" \
        "numpy==$(python3 -c 'import numpy; print(numpy.__version__)')"

COPY --chown=1000:1000 model_repository /models

# The image's own user triton-server, by number so that Kubernetes can see that it is not root.
# It has no home, and CuPy and Numba keep their compiled code in one.
USER 1000:1000
ENV HOME=/tmp

EXPOSE 8000 8001 8002
HEALTHCHECK --interval=30s --timeout=60s --start-period=180s CMD ["triton-letterbox", "health"]
CMD ["triton-letterbox", "serve", "--model-repository=/models", "--host=0.0.0.0"]
