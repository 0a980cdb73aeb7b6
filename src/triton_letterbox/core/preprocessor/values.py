"""Reading a JSON config, and turning the values that both libraries have into settings."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from triton_letterbox.core import parsers
from triton_letterbox.core.presets import PerChannel, Preset

T = TypeVar("T")

_LARGEST_FILE = 16 << 20  # a model's config lists its classes, which may be tens of thousands

# What both libraries do, whatever the config says.
THROUGH_PILLOW = Preset(rounding="truncate", pass_order="by_size", fill=(0, 0, 0))

side = parsers.whole(1, 16384)
crop_fraction = parsers.real(0.1, 1)


def read_json(file: Path) -> dict[str, Any]:
    """Return the object in a JSON file. Raises ValueError, with a reason that calls it "it"."""
    try:
        if not file.is_file():
            raise ValueError("there is no such file or folder")
        if file.stat().st_size > _LARGEST_FILE:
            raise ValueError(f"it is over {_LARGEST_FILE >> 20} MB, so it is no JSON config")
        root = json.loads(file.read_bytes())
    except OSError as error:
        raise ValueError(error.strerror) from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from None
    if not isinstance(root, dict):
        raise ValueError("it must hold a JSON object")
    return root


def parsed(config: Mapping[str, Any], key: str, parser: parsers.Parser[T]) -> T:
    """Parse the value of one key. Raises ValueError, with the key and what we can do."""
    try:
        return parser(config.get(key))
    except ValueError as expected:
        raise ValueError(f"{key} must be {expected}, not {json.dumps(config.get(key))}") from None


def in_levels(config: Mapping[str, Any], key: str, factor: float) -> PerChannel:
    """Return a mean or a std in 0 to 255 units, where the config's unit is `factor` levels."""
    values = parsed(config, key, parsers.per_channel(-65535, 65535))
    red, green, blue = (float(f"{value * factor:.15g}") for value in values)
    return red, green, blue


def fraction_for(cropped: tuple[int, int], resized: tuple[int, int]) -> float | None:
    """Return the shortest `crop_fraction` that leads from one size to the other, if any does."""
    exact = min(part / whole for part, whole in zip(cropped, resized, strict=True))
    for digits in range(1, 10):
        unit = int(10**digits)
        # With the exact fraction, float error can leave a side one short.
        for fraction in int(exact * unit) / unit, (int(exact * unit) - 1) / unit:
            if 0.1 <= fraction <= 1 and tuple(int(part / fraction) for part in cropped) == resized:
                return fraction
    return None
