"""Which of an image's detections to return. A request or a call may choose this for itself."""

from collections.abc import Mapping
from typing import NamedTuple

from triton_letterbox.core.settings import DetectSettings

Names = Mapping[int, str]  # the names of classes, by number

PER_REQUEST = ("confidence", "iou", "max_detections", "classes")


class Selection(NamedTuple):
    """The settings of the same names, with `classes` as numbers, or None for all."""

    confidence: float
    iou: float
    max_detections: int
    classes: frozenset[int] | None = None


def selection_of(
    settings: DetectSettings, names: Names, overrides: Mapping[str, object] | None = None
) -> Selection:
    """Return the selection of `settings`, with any of PER_REQUEST replaced from `overrides`.

    An override of None is no override. Raises ValueError for a bad value or an unknown class name.
    """
    given = {name: value for name, value in (overrides or {}).items() if value is not None}
    confidence, iou, most, classes = (
        settings.parse_one(name, given[name]) if name in given else getattr(settings, name)
        for name in PER_REQUEST
    )
    return Selection(confidence, iou, most, classes and _numbers(classes, names))


def _numbers(classes: tuple[int | str, ...], names: Names) -> frozenset[int]:
    numbers: set[int] = set()
    for each in classes:
        named = {number for number, name in names.items() if name == each}
        if isinstance(each, str) and not named:
            raise ValueError(f"classes has {each!r}, which is not the name of a class")
        numbers |= named or {int(each)}
    return frozenset(numbers)
