"""The end-to-end check, which sends real files through a real server."""

import io
import json
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
from PIL import Image

from letterbox_client import ServerError
from letterbox_client.connection import Connection
from triton_letterbox.core.errors import SetupError
from triton_letterbox.deploy.doctor.finding import Finding, fail, from_error, ok, warn
from triton_letterbox.deploy.launch import own_server
from triton_letterbox.gpu import cuda

_SIDE = 64
# Each kind of file, with Pillow's options for it and the decoder that should take it on a GPU.
_KINDS: dict[str, tuple[dict[str, Any], str]] = {
    "JPEG": ({"format": "JPEG"}, "cuda_jpeg"),
    "Progressive JPEG": ({"format": "JPEG", "progressive": True}, "cuda_jpeg"),
    "PNG": ({"format": "PNG"}, "cuda_png"),
    "WebP": ({"format": "WEBP"}, "cpu"),
    "JPEG2000": ({"format": "JPEG2000"}, "nvimgcodec"),
    "TIFF": ({"format": "TIFF"}, "nvimgcodec"),
}
_IDENTITY_SETTINGS = {"width": str(_SIDE), "height": str(_SIDE), "dtype": "uint8"}


def _file(options: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    pixels = np.random.default_rng(0).integers(0, 256, (_SIDE, _SIDE, 3), np.uint8)
    Image.fromarray(pixels).save(file, **options)
    return file.getvalue()


def _check_formats(connection: Connection) -> Iterator[Finding]:
    files, model = (_file(options) for options, _ in _KINDS.values()), connection.model("letterbox")
    replies = connection.ask(model, files, ("images", "info"))
    for (format, (_, usual)), (file, (arrays, error)) in zip(_KINDS.items(), replies, strict=True):
        decoder = json.loads(arrays["info"][0])["decoder"]
        expected = np.asarray(Image.open(io.BytesIO(file))).transpose(2, 0, 1)
        if error or not np.array_equal(arrays["images"], expected):
            fix = "install the project afresh in a new environment"
            yield fail(f"{format}: {error or f'wrong pixels from {decoder}'}", fix)
        elif cuda.gpu_count() and decoder != usual:
            yield warn(f"{format} took the CPU, and not {usual}", cuda.INSTALL_HINT)
        else:
            yield ok(f"{format}: the right pixels, from {decoder}")


def check() -> Iterator[Finding]:
    """Start a server, and yield a finding on the pixels and the decoder of each kind of file."""
    try:
        with (
            own_server(None, "letterbox", _IDENTITY_SETTINGS) as address,
            closing(Connection(address.url("grpc"))) as connection,
        ):
            yield from _check_formats(connection)
    except (SetupError, ServerError) as error:
        yield from_error("FAIL", error)
