"""What a decoder is given and what it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from triton_letterbox.core.errors import Code, ImageError
from triton_letterbox.core.geometry import Placement
from triton_letterbox.core.pictures import DevicePicture
from triton_letterbox.formats import Header
from triton_letterbox.gpu.cuda import Lane


@dataclass(slots=True)
class Job:
    data: memoryview
    header: Header
    placement: Placement
    row: int  # of the batch


class Declined(NamedTuple):
    """The next decoder may try. If there is none, this is the image's error."""

    code: Code
    message: str


# An ImageError is a rejection. It is final, because the next decoder might accept half a file.
Failure = Declined | ImageError
# Queues the rendering of pictures into their rows, after the work in a lane.
Draw = Callable[[list[DevicePicture], Lane], None]


class GpuDecoder(Protocol):
    name: str

    def takes(self, job: Job) -> bool:
        """Whether it reads this kind of file."""

    def decode(self, jobs: Sequence[Job], draw: Draw) -> list[Failure | None]:
        """For each job, None if its row is drawn and finished. Any other row may hold rubbish.

        Safe to call from several threads, each with the GPU selected.
        """

    def close(self) -> None: ...
