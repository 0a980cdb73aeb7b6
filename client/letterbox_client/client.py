"""The call of `Letterbox`, served by Triton, and the one that goes on to boxes."""

from collections.abc import Iterable

from letterbox_client import results
from letterbox_client.connection import Connection
from triton_letterbox.batch import Batch, Encoded, byte_views


class Client:
    """Preprocesses images on a Triton server. Safe to call from several threads.

        with Client("grpc://localhost:8001") as client:
            batch = client([jpeg_bytes, png_bytes])

    Each image is a request of its own, which the server batches again. So a call may have any
    number of images, and none is padded to the length of another.
    """

    def __init__(self, url: str, *, model: str | None = None) -> None:
        """`url` is grpc://HOST:PORT or http://HOST:PORT. Nothing is sent until the first call.

        `model` is for a model that is not named letterbox or detect.
        """
        self._name, self._connection = model, Connection(url)

    def __call__(self, files: Iterable[Encoded]) -> Batch:
        """Preprocess a batch. A bad image raises nothing: `errors` says which and why.

        Raises ServerError if the server cannot be reached or does not serve the model.
        """
        views, model = byte_views(files), self._connection.model(self._name or "letterbox")
        return results.batch_of(model, [*self._connection.ask(model, views, results.BATCH_OUTPUTS)])

    def detect(self, files: Iterable[Encoded]) -> results.Detections:
        """The boxes in each image. It raises in the same way, and also if the detector fails."""
        views, model = byte_views(files), self._connection.model(self._name or "detect")
        return results.detections_of(
            [*self._connection.ask(model, views, results.DETECTION_OUTPUTS)]
        )

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
