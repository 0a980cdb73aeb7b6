"""What every network takes and does, whether it is a model of the server or an ONNX file."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from triton_letterbox.core.settings import Settings
from triton_letterbox.networks.role import DETECTOR, Role

# Inputs of the DETR family's exports that follow from the canvas.
SIZES, MASK = "orig_target_sizes", "pixel_mask"

# A network takes NumPy or CuPy arrays by their names, converts them to the types that it declares,
# and returns its outputs in the same way. It raises DetectorError if it fails. CuPy outputs are
# ready for work on the caller's current stream.
Network = Callable[[Mapping[str, Any]], dict[str, Any]]

Tensors = dict[str, tuple[str, list[int]]]  # each tensor's Triton data type and dims, by name


def fits(declared: Sequence[int], real: Sequence[int]) -> bool:
    """Return whether the dims `declared` allow the shape `real`. A -1 allows any size."""
    return len(declared) == len(real) and all(
        wanted in (size, -1) for wanted, size in zip(declared, real, strict=True)
    )


class DetectorSpec(NamedTuple):
    """What a detector takes and gives.

    Attributes:
        input: the name of its image input.
        other_inputs: the type and dims of SIZES and MASK, if it takes them.
        batch: the most images for one call, or None for any number.
        unbatched: the outputs that have no batch dimension.
        sizes: the only batch sizes to call it with, from the smallest, or none for any. A call is
            padded to the next of them, which may be more than `batch`.
        role: whether it is the detector itself or the second model.
    """

    name: str
    input: str
    other_inputs: Mapping[str, tuple[str, list[int]]]
    batch: int | None
    unbatched: Collection[str] = ()
    sizes: tuple[int, ...] = ()
    role: Role = DETECTOR

    @property
    def who(self) -> str:
        """The words for it in a message, such as "the second model 'resnet'"."""
        return self.role.who(self.name)

    def size_for(self, count: int) -> int:
        """Return the batch size that a call with `count` images is padded to."""
        return next((size for size in self.sizes if size >= count), count)


def require_a_usable_mask(
    who: str, other_inputs: Mapping[str, tuple[str, list[int]]], settings: Settings, role: Role
) -> None:
    """Raise ValueError if the detector `who` takes a MASK that we cannot make under `settings`."""
    if MASK not in other_inputs:
        return
    if (settings.fit == "contain" or not settings.enlarge) and settings.anchor != "top_left":
        anchor, fit = role.setting("anchor"), role.setting("fit")
        raise ValueError(f"{who} takes a {MASK}, and so needs {anchor}=top_left or {fit}=stretch")
    if len(dims := other_inputs[MASK][1]) != 2:
        raise ValueError(f"{who} takes {MASK} as {dims}, and not as [height, width]")


class DetectorError(RuntimeError):
    """The detector failed, or answered in another form. If `is_transient`, a retry may work."""

    def __init__(self, message: str, is_transient: bool = False) -> None:
        super().__init__(message)
        self.is_transient = is_transient
