"""`Client`, which preprocesses images or detects objects in them on a Triton server."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeVar

from letterbox_client import results
from letterbox_client.connection import Connection
from letterbox_client.datasets import Record
from letterbox_client.model import Model, Reply
from letterbox_client.options import IN_FLIGHT, File, Options
from letterbox_client.packing import Item
from letterbox_client.results import BATCH_OUTPUTS, detection_outputs
from triton_letterbox.core.batch import Batch, may_refill, require_many
from triton_letterbox.core.results import Detections
from triton_letterbox.core.selection import PER_REQUEST, as_parameters
from triton_letterbox.core.sources import ImageInput, Source, source_of

Result = TypeVar("Result")
Classes = int | str | Iterable[int | str]


class Client:
    """Preprocesses images on a Triton server. Safe to call from several threads.

        with Client("grpc://localhost:8001") as client:
            batch = client([jpeg_bytes, png_bytes])

    Each image is a request of its own, which the server batches again. So a call may have any
    number of images, and none is padded to the length of another.
    """

    def __init__(
        self,
        url: str,
        *,
        model: str | None = None,
        in_flight: int = IN_FLIGHT,
        timeout_s: float | None = None,
        retries: int | None = None,
        headers: Mapping[str, str] | None = None,
        ca_cert: File | None = None,
        client_cert: File | None = None,
        client_key: File | None = None,
        shared_memory: str | None = None,
    ) -> None:
        """Set up the client. Nothing is sent until the first call.

        Args:
            url: grpc://HOST:PORT or http://HOST:PORT, or with TLS grpcs:// or https://.
            model: the model's name, if it is not letterbox or detect.
            in_flight: the most requests at once, over all threads. Fewer are sent while the
                server's queue is full.
            timeout_s: the time limit of each request. One that times out is not sent again.
            retries: how often a request is sent again, with growing waits, while the server is
                unavailable or full. The default is 7, or 2 if the server has never answered.
            headers: sent with every request.
            ca_cert, client_cert, client_key: PEM files for TLS.
            shared_memory: "system" or "cuda", to receive `images` through shared memory from a
                server on this machine.
        """
        certificates = ca_cert, client_cert, client_key
        options = Options(
            in_flight, timeout_s, retries, dict(headers or {}), *certificates, shared_memory
        )
        self._name, self._connection = model, Connection(url, options)

    def __call__(self, files: Iterable[ImageInput | Record]) -> Batch:
        """Preprocess a batch. A bad image raises nothing: `errors` says which and why.

        Raises ServerError if the server cannot be reached or does not serve the model.
        """
        items, model = _checked(files), self._model("letterbox")
        pairs = self._connection.ask(model, items, BATCH_OUTPUTS)
        return self._batch_of(model, [reply for _, reply in pairs])

    def detect(
        self,
        files: Iterable[ImageInput | Record],
        *,
        confidence: float | None = None,
        iou: float | None = None,
        max_detections: int | None = None,
        classes: Classes | None = None,
    ) -> Detections:
        """Return what is in each image. A bad image raises nothing: `errors` says which and why.

        The keyword arguments replace the model's settings of the same names for this call.

        Raises ValueError for a value that no model takes. Raises ServerError if the server cannot
        be reached, does not serve the model or refuses a value, or if its detector fails.
        """
        overrides = _overrides(confidence, iou, max_detections, classes)
        items, model = _checked(files), self._model("detect")
        pairs = self._connection.ask(model, items, detection_outputs(model), overrides=overrides)
        return results.detections_of(model, [reply for _, reply in pairs])

    def stream(
        self, files: Iterable[Item], batch_size: int = 32
    ) -> Iterator[tuple[list[Item], Batch]]:
        """Preprocess any number of images, and yield (inputs, `Batch`) for each batch, in order.

        The next requests are in flight while you work on a batch.
        """
        model = self._model("letterbox")
        finish = partial(self._batch_of, model)
        return self._stream(model, files, batch_size, BATCH_OUTPUTS, finish)

    def detect_stream(
        self,
        files: Iterable[Item],
        batch_size: int = 32,
        *,
        confidence: float | None = None,
        iou: float | None = None,
        max_detections: int | None = None,
        classes: Classes | None = None,
    ) -> Iterator[tuple[list[Item], Detections]]:
        """Detect in any number of images, and yield (inputs, `Detections`) as `stream` does.

        The keyword arguments are those of `detect`.
        """
        overrides = _overrides(confidence, iou, max_detections, classes)
        model = self._model("detect")
        finish = partial(results.detections_of, model)
        return self._stream(model, files, batch_size, detection_outputs(model), finish, overrides)

    def _model(self, usual_name: str) -> Model:
        return self._connection.model(self._name or usual_name)

    def _batch_of(self, model: Model, replies: list[Reply]) -> Batch:
        # The replies may come from after a reload, and under `stride` the settings shape the batch.
        return results.batch_of(self._connection.refreshed(model), replies, self._connection.arrays)

    def _stream(
        self,
        model: Model,
        files: Iterable[Item],
        size: int,
        outputs: Sequence[str],
        finish: Callable[[list[Reply]], Result],
        overrides: Mapping[str, str] | None = None,
    ) -> Iterator[tuple[list[Item], Result]]:
        require_many(files)
        if size < 1:
            raise ValueError(f"batch_size must be at least 1, not {size}")
        pairs = self._connection.ask(model, files, outputs, overrides=overrides)
        parts = iter(lambda: list(itertools.islice(pairs, size)), [])
        return (
            ([item for item, _ in part], finish([reply for _, reply in part])) for part in parts
        )

    def close(self) -> None:
        """Wait for the requests in flight, then release the connection and any shared memory."""
        self._connection.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _overrides(*values: object) -> dict[str, str]:
    return as_parameters(dict(zip(PER_REQUEST, values, strict=True)))


def _checked(files: Iterable[ImageInput | Record]) -> list[Source | Record]:
    """Return the files as a list. Raises TypeError for a wrong type, before anything is sent."""
    require_many(files)
    refills = may_refill(files)
    return [f if isinstance(f, Record) else source_of(f, n, refills) for n, f in enumerate(files)]
