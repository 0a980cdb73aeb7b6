"""Which of an image's detections to return. A request or a call may choose this for itself."""

import difflib
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from triton_letterbox.core.settings import DetectSettings

Names = Mapping[int, str]  # the names of classes, by number

PER_REQUEST = ("confidence", "iou", "max_detections", "classes")
# The first release ignores the request parameters above, but refuses an `on_error` that it does not
# know. So a client that must not be ignored sends this one, which otherwise means "mark".
MARK_AND_SELECT = "mark_and_select"
# Only a detector's outputs tell whether they need NMS, so this is said after it has answered.
IOU_CANNOT_APPLY = "iou cannot apply: this detector's results are final, and get no NMS here"


class Selection(NamedTuple):
    """The settings of the same names, with `classes` as numbers, or None for all."""

    confidence: float
    iou: float
    max_detections: int
    classes: frozenset[int] | None = None


def _parsed(overrides: Mapping[str, object]) -> dict[str, Any]:
    """Parse those of PER_REQUEST that `overrides` has. A value of None is no override.

    Raises ValueError for a bad value. `classes="none"` gives None, which keeps every class.
    """
    return {
        name: DetectSettings.parse_one(name, value)
        for name in PER_REQUEST
        if (value := overrides.get(name)) is not None
    }


def as_parameters(overrides: Mapping[str, object]) -> dict[str, str]:
    """Return `overrides` as request parameters. Raises ValueError for a bad value.

    They are text, which every client and server can carry, and which loses no digit of a float.
    """
    return {name: str(value) for name, value in _parsed(overrides).items()}


def selection_of(
    settings: DetectSettings, names: Names, overrides: Mapping[str, object] | None = None
) -> Selection:
    """Return the selection of `settings`, with any of PER_REQUEST replaced from `overrides`.

    Raises ValueError for a bad value, an unknown class, or any override under `raw`.
    """
    given = _parsed(overrides or {})
    if given and settings.is_raw:
        raise ValueError(
            f"{next(iter(given))} cannot apply: the format raw returns the detector's own outputs"
        )
    confidence, iou, most, classes = (given.get(n, getattr(settings, n)) for n in PER_REQUEST)
    return Selection(confidence, iou, most, classes and class_numbers(classes, names))


def class_numbers(classes: str, names: Names) -> frozenset[int]:
    """Return the numbers of the classes in the parsed setting `classes`. Raises ValueError."""
    by_name: dict[str, list[int]] = {}
    for number, name in names.items():
        by_name.setdefault(name, []).append(number)
    last, numbers = max(names, default=None), set[int]()
    for each in json.loads(classes) if classes.startswith("[") else _split(classes, names):
        if each in by_name:
            numbers.update(by_name[each])
        elif isinstance(each, str) and not each.isdecimal():
            raise ValueError(f"classes has {each!r}, {_why_unknown(each, names)}")
        elif last is not None and int(each) > last:
            raise ValueError(f"classes has {each}, but the classes that have names end at {last}")
        else:
            numbers.add(int(each))
    return frozenset(numbers)


def _parts(text: str) -> tuple[str, ...]:
    return tuple(part.strip() for part in text.split(","))


def _split(text: str, names: Names) -> Iterator[str]:
    """Yield the classes in a text with commas, where a name may have commas of its own.

    Raises ValueError if the text could mean two things.
    """
    by_parts = {_parts(name): name for name in names.values()}
    parts, start = _parts(text), 0
    longest = max(map(len, by_parts), default=1)
    while start < len(parts):
        runs = (parts[start : start + length] for length in range(longest, 1, -1))
        run = next((run for run in runs if run in by_parts), parts[start : start + 1])
        name = by_parts.get(run, run[0])
        if len(run) > 1 and all((part,) in by_parts for part in run):
            raise ValueError(
                f"classes has {name!r}, which may be one class or {len(run)}: write "
                f"{json.dumps([name])} or {json.dumps(run)}"
            )
        if run in by_parts and name.isdecimal() and names.get(int(name), name) != name:
            raise ValueError(
                f"classes has {name}, which is the name of one class and the number of another: "
                f'write ["{name}"] for the name, or [{int(name)}] for the number'
            )
        yield name
        start += len(run)


def _why_unknown(name: str, names: Names) -> str:
    if not names:
        return "but the classes have no names: give numbers, or the setting labels"
    by_lower = {each.lower(): each for each in names.values()}
    starting = [each for each in by_lower if each.startswith(f"{name.lower()},")]
    close = starting or difflib.get_close_matches(name.lower(), by_lower, 1)
    hint = f"did you mean {by_lower[close[0]]!r}?" if close else f"such as {names[min(names)]!r}"
    return f"which is not the name of a class ({hint})"
