"""Parsers that read a setting from text or from a value of its own type.

A parser's ValueError holds only what was expected, to follow "NAME must be".
"""

import json
import math
import numbers
import os
import re
from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

import numpy as np

from triton_letterbox.core.presets import Colour, PerChannel

T = TypeVar("T")
Parser = Callable[[object], T]

_SPELLINGS = {"center": "centre", "center_floor": "centre_floor", "greedynmm": "greedy_nmm"}
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def named(name: str, parser: Parser[T], value: object) -> T:
    """Parse the value of a setting or an argument. Its ValueError says what `name` must be."""
    try:
        return parser(value)
    except ValueError as expected:
        raise ValueError(f"{name} must be {expected}, not {value!r}") from None


def choice(choices: Collection[str]) -> Parser[str]:
    """Return a parser for one of `choices`. It ignores case, and reads `-` as `_`."""

    def parse(value: object) -> str:
        word = value.strip().lower().replace("-", "_") if isinstance(value, str) else ""
        word = _SPELLINGS.get(word, word)
        if word not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return word

    return parse


def flag(value: object) -> bool:
    """Parse true, yes or 1 as True, and false, no or 0 as False."""
    try:
        return _FLAGS[str(value).strip().lower()]
    except KeyError:
        raise ValueError("true or false") from None


def whole(least: int, most: int | None = None) -> Parser[int]:
    """Return a parser for an integer from `least` to `most`, inclusive."""

    def parse(value: object) -> int:
        if isinstance(value, str) and re.fullmatch(r"\s*[0-9]+(_[0-9]+)*\s*", value):
            value = int(value)
        if isinstance(value, numbers.Integral) and not isinstance(value, bool):
            number = int(value)
            if number >= least and (most is None or number <= most):
                return number
        raise ValueError(f"a whole number from {least} " + ("up" if most is None else f"to {most}"))

    return parse


def real(least: float, most: float, kind: str = "a number") -> Parser[float]:
    """Return a parser for a float from `least` to `most`. Its error calls the value `kind`."""

    def parse(value: object) -> float:
        decimal = r"\s*[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?\s*"
        if isinstance(value, str) and re.fullmatch(decimal, value):
            value = float(value)
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        number = float(value) if is_number else math.nan  # type: ignore[arg-type]
        if not least <= number <= most:
            raise ValueError(f"{kind} from {least} to {most}")
        return number

    return parse


def optional(parser: Parser[T]) -> Parser[T | None]:
    """Return a parser that gives None for None or "none", and otherwise calls `parser`."""

    def parse(value: object) -> T | None:
        if value is None or (isinstance(value, str) and value.strip().lower() == "none"):
            return None
        try:
            return parser(value)
        except ValueError as expected:
            raise ValueError(f"none, {expected}") from None

    return parse


def _three(parser: Parser[T], value: object) -> tuple[T, T, T]:
    """Parse three values, or one value that stands for all three."""
    if isinstance(value, list | tuple | np.ndarray):
        parts = list(np.ravel(value) if isinstance(value, np.ndarray) else value)
    else:
        parts = str(value).strip().strip("()[]").split(",")
    first, second, third = map(parser, parts * 3 if len(parts) == 1 else parts)
    return first, second, third


def colour(value: object) -> Colour:
    """Parse #RRGGBB, one grey level, or three levels into (R, G, B) from 0 to 255."""
    if isinstance(value, str) and re.fullmatch(r"\s*#[0-9a-fA-F]{6}\s*", value):
        value = list(bytes.fromhex(value.strip()[1:]))
    try:
        return _three(whole(0, 255), value)
    except ValueError:
        raise ValueError("#RRGGBB, or one grey level or R,G,B from 0 to 255") from None


def per_channel(least: float, most: float) -> Parser[PerChannel]:
    """Return a parser for three floats from `least` to `most`, or one for all channels."""

    def parse(value: object) -> PerChannel:
        try:
            return _three(real(least, most), value)
        except ValueError:
            raise ValueError(f"one number or three with commas, from {least} to {most}") from None

    return parse


def model_name(value: object) -> str:
    """Parse the name of a Triton model, which must also be safe as the name of a folder."""
    if not isinstance(value, str) or not re.fullmatch(r"\s*\w[\w.+@-]*\s*", value):
        raise ValueError("a model's name, of letters, digits and _ . + @ -")
    return value.strip()


def tensor_name(value: object) -> str:
    """Parse the name of a tensor, which may be any printable text."""
    if not isinstance(value, str) or not value.strip() or not value.strip().isprintable():
        raise ValueError("a tensor's name")
    return value.strip()


def path(value: object) -> str:
    """Parse the path of a file or a folder, which is kept exactly as it was given."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text:
        raise ValueError("a path")
    return text


def detector(value: object) -> str:
    """Parse the name of a Triton model, or the path of an ONNX file."""
    if isinstance(value, os.PathLike) or str(value).lower().endswith(".onnx"):
        return path(value)
    try:
        return model_name(value)
    except ValueError as expected:
        raise ValueError(f"{expected}, or the path of a file that ends in .onnx") from None


def _several(value: object) -> list[object]:
    """Return the items of a collection, the parts of a text with commas, or one other value."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return list(value) if isinstance(value, Iterable) else [value]


def batch_sizes(value: object) -> tuple[int, ...]:
    """Parse one or more batch sizes, and sort them."""
    try:
        if sizes := {*map(whole(1, 4096), _several(value))}:
            return tuple(sorted(sizes))
    except ValueError:
        pass
    raise ValueError("whole numbers from 1 to 4096, with commas")


def tile_size(value: object) -> tuple[int, int]:
    """Parse a width and a height, such as 640x480 or (640, 480), or one number for both."""
    if isinstance(value, str):
        value = re.sub("[xX\N{MULTIPLICATION SIGN}]", ",", value.strip().strip("()[]"))
    try:
        sides = [*map(whole(1, 65536), _several(value))]
        width, height = sides * 2 if len(sides) == 1 else sides
    except (ValueError, TypeError):
        raise ValueError("a size in whole pixels from 1 to 65536, such as 640 or 640x480") from None
    return width, height


tile_overlap = real(0, 0.99)


def keypoint_shape(value: object) -> tuple[int, int]:
    """Parse the number of key points and of values for each, such as 17,3 or [17, 3]."""
    try:
        points, values = _several(value.strip().strip("()[]") if isinstance(value, str) else value)
        return whole(1)(points), whole(2, 3)(values)
    except ValueError:
        raise ValueError("the number of key points and then 2 or 3, such as 17,3") from None


def classes(value: object) -> str:
    """Parse one or more classes, each a number or a name, into one text.

    A collection, or its JSON, gives a JSON list. Any other text keeps its commas, since only the
    classes' names can tell which of them separate, and whether digits are a name.
    """
    try:
        if isinstance(value, str) and not value.lstrip().startswith("["):
            if "" not in _several(value):
                return value.strip()
        elif parts := _several(json.loads(value) if isinstance(value, str) else value):
            listed = [part if part and isinstance(part, str) else whole(0)(part) for part in parts]
            return json.dumps(listed, ensure_ascii=False)
    except (ValueError, RecursionError):
        pass
    raise ValueError('numbers or names of classes, with commas or as a JSON list like [0, "dog"]')
