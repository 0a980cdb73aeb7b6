"""What `run` needs of a model, whether that is in this process or on a server."""

from collections.abc import Callable, Collection, Generator, Iterable, Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from letterbox_client import ImageError, Record
from triton_letterbox.core.results import Found
from triton_letterbox.core.selection import Names
from triton_letterbox.core.settings import Settings


class Outcome(NamedTuple):
    """What became of one record. Unless it has an `error`, a detect model gives it `found`.

    `arrays` has those of `images`, `shift`, `scale` and `source_size` that were asked for.
    """

    record: Record
    error: ImageError | None
    found: Found | None = None
    arrays: Mapping[str, NDArray[Any]] = {}


def require_boxes(option: str, format: str | None) -> None:
    """Raise ValueError, for this `option`, unless a model of this `format` gives boxes."""
    if format in (None, "classify", "raw"):
        why = f"its format is {format}" if format else "it only preprocesses"
        raise ValueError(
            f"{option} needs boxes, and the model gives none, since {why}: "
            "give a detector as --model"
        )


class JobModel(NamedTuple):
    """A model that is ready to be started.

    Attributes:
        settings: its own, except those of geometry and colour if it `hides_pixels`.
        hides_pixels: whether those are in a file that only its server can read.
        format: its `detector_format`, or None if it only preprocesses.
        outputs: the names of the tensors that it has, or would have on a server.
        names: those of its classes, if they are known here.
        max_bytes: of one file.
        facts: all that decides its results, as text by name, for `--resume` to compare.
        outcomes: takes records and the names for `Outcome.arrays`, and yields runs of outcomes in
            the records' order.
    """

    name: str
    settings: Settings
    hides_pixels: bool
    format: str | None
    outputs: Collection[str]
    names: Names
    max_bytes: int
    facts: Mapping[str, str]
    outcomes: Callable[[Iterable[Record], Collection[str]], Generator[list[Outcome], None, None]]
