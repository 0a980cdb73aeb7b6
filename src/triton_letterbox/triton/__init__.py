"""The code that runs inside a Triton server."""
