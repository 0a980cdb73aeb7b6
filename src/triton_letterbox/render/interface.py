"""What every renderer takes and does."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from triton_letterbox.core.pictures import Picture
from triton_letterbox.core.views import View
from triton_letterbox.gpu.workspace import Workspace
from triton_letterbox.render.outputs import OutputBuffers


class Pictures(Protocol):
    """What a renderer needs of a `DecodedBatch`."""

    @property
    def pictures(self) -> Mapping[int, Picture]:
        """The pictures, by the index that a view's `image` gives."""

    @property
    def workspace(self) -> Workspace | None:
        """The workspace that holds them on the GPU, or None if they are in host memory."""


class HostPictures(NamedTuple):
    """Pictures in host memory, which may come from several leases."""

    pictures: Mapping[int, Picture]
    workspace: None = None


# Stands in for the pictures of images that have failed, whose views are then all padding.
NO_PICTURES: Pictures = HostPictures({})


class Renderer(Protocol):
    """Fills output rows from views of pictures. Safe to call from several threads."""

    def render(self, decoded: Pictures, views: Sequence[View], outputs: OutputBuffers) -> None:
        """Fill each view's row, or queue that work.

        Pictures on the GPU are rendered on their workspace's stream, so waiting for their lease
        waits for this too. Pictures in host memory have been read when this returns, but for their
        rows call `wait`.
        """

    def wait(self) -> None:
        """Wait until the views of pictures in host memory are finished."""
