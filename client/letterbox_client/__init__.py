"""Calls the letterbox and detect models of a Triton server. Imports no decoder and no CUDA."""

from letterbox_client.client import Client
from letterbox_client.datasets import Record, read_records
from letterbox_client.errors import ServerError
from triton_letterbox import Batch, ImageError
from triton_letterbox.core.results import Detections

__all__ = ["Batch", "Client", "Detections", "ImageError", "Record", "ServerError", "read_records"]
