"""Reading a Hugging Face or timm config as values for the geometry and colour settings."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from triton_letterbox.core import parsers
from triton_letterbox.core.preprocessor import hugging_face, timm
from triton_letterbox.core.preprocessor.values import read_json
from triton_letterbox.core.presets import Preset

# The files that a folder may hold, in Transformers' order of preference, and the key that shows
# that each is about pictures.
_FILES = {
    "processor_config.json": hugging_face.NESTED,
    "preprocessor_config.json": None,
    "config.json": timm.NESTED,
}


def find(folder: Path) -> Path | None:
    """Return the config in `folder` that describes preprocessing, or None if it has none."""
    for name, key in _FILES.items():
        file = folder / name
        try:
            if file.is_file() and (key is None or key in read_json(file)):
                return file
        except ValueError as error:
            raise ValueError(f"{str(file)!r} cannot be read: {error}") from None
    return None


def read(path: str | os.PathLike[str], chosen: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the settings that a config, or the one in a folder, stands for, by their names.

    They include `width` and `height`, unless the config gives each picture a size of its own. Then
    `chosen`, the settings that will override these, must have both. Raises ValueError for that, and
    for a config that is unreadable or asks for something that no setting can do.
    """
    file, chosen = Path(path), chosen or {}
    if file.is_dir():
        if not (found := find(file)):
            raise ValueError(
                f"the folder {str(file)!r} has no preprocessor_config.json, and no config.json of "
                "timm"
            )
        file = found
    try:
        config = read_json(file)
        if timm.NESTED in config:
            preset, others = timm.read(config)
        else:
            preset, others = hugging_face.read(config, file.parent, chosen)
    except ValueError as error:
        raise ValueError(f"the preprocessor {str(file)!r} cannot be used: {error}") from None
    if str(chosen.get("channel_order")).strip().lower() == "bgr":
        preset = preset._replace(channel_order="bgr", mean=preset.mean[::-1], std=preset.std[::-1])
    return others | preset._asdict()


def expanded(chosen: Mapping[str, Any], folder: Path = Path()) -> dict[str, Any]:
    """Return `chosen` with plain values in place of `preprocessor`. Its other settings win.

    A relative path starts at `folder`. Raises ValueError.
    """
    rest = dict(chosen)
    given = rest.pop("preprocessor", None)
    path = parsers.named("preprocessor", parsers.optional(parsers.path), given)
    if path is None:
        return rest
    rest = {k: v for k, v in rest.items() if v is not None or k not in Preset._fields}
    return read(folder / path, rest) | rest
