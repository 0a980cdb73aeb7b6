# From the repository's root: docker build -f docker/Dockerfile -t triton-letterbox .

# 25.07 is the last Triton image with CUDA 12.
FROM nvcr.io/nvidia/tritonserver:25.07-py3

# The image is built for numpy 1, so pip must not raise it.
RUN --mount=type=bind,target=/source \
    python3 -m pip install --no-cache-dir '/source[cu12]' 'numpy<2'

COPY model_repository /models

EXPOSE 8000 8001 8002
CMD ["triton-letterbox", "serve", "--model-repository=/models", "--host=0.0.0.0"]
