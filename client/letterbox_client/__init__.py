"""Calls the letterbox model of a Triton server. Imports no decoder and no CUDA."""

from letterbox_client.client import Client
from letterbox_client.transport import ServerError
from triton_letterbox import Batch, ImageError

__all__ = ["Batch", "Client", "ImageError", "ServerError"]
