"""Settings as command-line options, and the checks of options that several commands share."""

import argparse
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from triton_letterbox.core.presets import Preset
from triton_letterbox.core.settings import (
    SECOND_SETTINGS,
    VIEW_SETTINGS,
    DetectSettings,
    Settings,
    switch_of,
)


def count(text: str) -> int:
    """Parse an option's value as an integer from 1 to 65536, for argparse's `type`."""
    if not text.isdecimal() or not 0 < int(text) <= 65536:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to 65536, not {text!r}")
    return int(text)


def make_folder(out: Path) -> None:
    """Create the folder for --out if need be. Raises ValueError if it is a file or a URL."""
    if re.match(r"[A-Za-z][\w+.-]+:/", str(out)):  # A Path has made one slash of the two.
        raise ValueError("--out must be a local folder, and not a URL: copy it there afterwards")
    if out.exists() and not out.is_dir():
        raise ValueError(f"--out must be a folder, and {str(out)!r} is a file")
    out.mkdir(parents=True, exist_ok=True)


def add_settings(parser: argparse.ArgumentParser, kind: type[Settings] = Settings) -> None:
    """Add an option for each setting of the class `kind`."""
    groups = {
        None: parser.add_argument_group("settings"),
        "tile_size": parser.add_argument_group("tiles"),
        "second_model": parser.add_argument_group("second model"),
    }
    defaults = DetectSettings(detector="any")
    of_pixels = [SECOND_SETTINGS[name] for name in VIEW_SETTINGS]
    for setting in fields(kind):
        name = setting.name
        default = "the preset's" if name in Preset._fields else defaults.text(name)
        is_told = name not in ("detector", "tile_merge", "second_format")
        meaning = setting.metadata["meaning"] + f" (default: {default})" * is_told
        groups[switch_of(name)].add_argument(
            *dict.fromkeys((f"--{name.replace('_', '-')}", f"--{name}")),
            metavar={int: "N", bool: "BOOL"}.get(type(setting.default), "TEXT"),
            help=argparse.SUPPRESS if name in of_pixels else meaning,
        )
    if kind is DetectSettings:
        options = ", ".join(f"--{name.replace('_', '-')}" for name in of_pixels)
        parser.add_argument_group(
            "second model's preprocessing",
            "Each of these is the second model's own value of a setting above, and by default "
            f"comes from that model: {options}",
        )


def chosen_settings(options: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that were given, as text by name. Raises ValueError for a bad one."""
    given = {
        setting.name: getattr(options, setting.name, None) for setting in fields(DetectSettings)
    }
    chosen = {name: value for name, value in given.items() if value is not None}
    # Whether they suit each other depends on the model, which may give the canvas and the format.
    for name in sorted(chosen.keys() - {"detector"}, key=[*given].index):
        DetectSettings.parse_one(name, chosen[name])
    return chosen
