name: triton-letterbox

services:
  letterbox:
    image: triton-letterbox
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        CUDA: ${CUDA:-12}
        # With no value here, it is taken from the environment if it is set there.
        BASE_IMAGE:
    # `serve` gives Triton the flags that keep GPU outputs right: --pinned-memory-pool-byte-size=0,
    # and a CUDA pool that is sized for these models. Settings go here too, as in --width=320.
    command: [triton-letterbox, serve, --model-repository=/models, --host=0.0.0.0]
    # To serve your own models, as `init /path/to/models --detector MODEL.onnx` writes them:
    # volumes: [/path/to/models:/models:ro]
    ports:
      # Triton lets in whoever reaches it, so these are for this machine alone.
      - 127.0.0.1:8000-8002:8000-8002
    # Every batch passes through it, and Docker's default is 64 MB. `plan` gives the size.
    shm_size: 2gb
    init: true
    restart: unless-stopped
    stop_grace_period: 65s
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
