"""The result of decoding: a lease on the memory that holds some pictures."""

from collections.abc import Callable, Mapping, Sequence

from triton_letterbox.core.pictures import Picture
from triton_letterbox.decode.images import DecodeStatus, EncodedImage
from triton_letterbox.gpu.workspace import Workspace


class DecodedBatch:
    """The pictures of one sub-batch. They can be rendered any number of times until `close`.

    On a GPU the decoding may only be queued. Work that is queued behind it on the workspace's
    stream sees the pixels, so rendering need not wait for the statuses. A picture whose status then
    turns out bad holds rubbish, though never another image's pixels.

    Attributes:
        images: the images of the sub-batch.
        pictures: by each image's index in the batch. One that is known to have failed has none.
        workspace: where the pictures are, or None if they are in host memory.
        on_close: gives the memory back, and is told whether all work on it has ended.
    """

    __slots__ = ("_statuses", "images", "on_close", "pictures", "workspace")

    def __init__(
        self,
        images: Sequence[EncodedImage],
        pictures: Mapping[int, Picture],
        workspace: Workspace | None = None,
        statuses: Sequence[DecodeStatus] | None = None,
    ) -> None:
        """`statuses` has one for each image. Without it, every image has succeeded."""
        self.images, self.pictures, self.workspace = images, pictures, workspace
        self._statuses = statuses
        self.on_close: Callable[[bool], None] | None = None

    def wait(self) -> Sequence[DecodeStatus] | None:
        """Wait for the decoding and for any rendering, and return each image's status.

        None means that the decoder has queued a second attempt at the same pictures. Whatever was
        rendered from them must be rendered again, and then waited for again.
        """
        if self.workspace:
            self.workspace.stream.wait()
        return self._read_statuses()

    def _read_statuses(self) -> Sequence[DecodeStatus] | None:
        """A decoder whose kernels report the statuses overrides this."""
        return self._statuses or [None] * len(self.images)

    def close(self, is_idle: bool = False) -> None:
        """Wait for any work on the pictures, and give their memory back. Closing twice is safe.

        A caller that has queued nothing since `wait` gave the statuses may say that it `is_idle`.
        """
        on_close, self.on_close = self.on_close, None
        workspace, self.workspace, self.pictures = self.workspace, None, {}
        try:
            if workspace and not is_idle:
                workspace.stream.wait()
            is_idle = True
        finally:
            if on_close:
                on_close(is_idle)
