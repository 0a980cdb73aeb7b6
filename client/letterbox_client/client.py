"""The call of `Letterbox`, served by Triton."""

import functools
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from letterbox_client.transport import ServerError, connect
from triton_letterbox.batch import Batch, Encoded, byte_views
from triton_letterbox.errors import STATUS, ImageError

_IN_FLIGHT = 16
_ARRAYS = ("images", "shift", "scale", "source_size")
_CODES = {number: code for code, number in STATUS.items()}
_DTYPES = {"TYPE_FP32": "f4", "TYPE_FP16": "f2", "TYPE_UINT8": "u1", "TYPE_INT32": "i4"}


class _Model(NamedTuple):
    input: dict[str, Any]
    outputs: dict[str, dict[str, Any]]  # those to request, by name


class Client:
    """Preprocesses images on a Triton server. Safe to call from several threads.

        with Client("grpc://localhost:8001") as client:
            batch = client([jpeg_bytes, png_bytes])

    Each image is a request of its own, which the server batches again. So a call may have any
    number of images, and none is padded to the length of another.
    """

    def __init__(self, url: str, *, model: str = "letterbox") -> None:
        """`url` is grpc://HOST:PORT or http://HOST:PORT. Nothing is sent until the first call."""
        self._name = model
        self._transport = connect(url, model, _IN_FLIGHT)
        self._pool = ThreadPoolExecutor(_IN_FLIGHT, thread_name_prefix="letterbox-client")

    @functools.cached_property
    def _model(self) -> _Model:
        config = self._transport.config()
        declared = {output["name"]: output for output in config.get("output", [])}
        missing = [name for name in (*_ARRAYS, "status") if name not in declared]
        if missing:
            raise ServerError(f"the model {self._name!r} lacks the outputs {', '.join(missing)}")
        wanted = [name for name in (*_ARRAYS, "status", "info") if name in declared]
        return _Model(config["input"][0], {name: declared[name] for name in wanted})

    def __call__(self, files: Iterable[Encoded]) -> Batch:
        """Preprocess a batch. A bad image raises nothing: `errors` says which and why.

        Raises ServerError if the server cannot be reached or does not serve the model.
        """
        views = byte_views(files)
        model = self._model
        results = list(
            self._pool.map(
                lambda file: self._transport.infer(model.input, file, list(model.outputs)), views
            )
        )
        images, shift, scale, source_size = (
            np.concatenate([result.as_numpy(name) for result in results])
            if results
            else _no_rows(model.outputs[name])
            for name in _ARRAYS
        )
        return Batch(images, shift, scale, source_size, [_error(result) for result in results])

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._transport.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _no_rows(declared: dict[str, Any]) -> Any:
    shape = [0, *(max(int(size), 0) for size in declared["dims"])]
    return np.empty(shape, _DTYPES[declared["data_type"]])


def _error(result: Any) -> ImageError | None:
    status = int(result.as_numpy("status")[0, 0])
    if status == 0:
        return None
    info = result.as_numpy("info")
    if info is None:
        return ImageError(_CODES[status], "the model does not declare the output 'info'")
    facts = json.loads(info[0, 0])
    return ImageError(facts["code"], facts["message"])
