"""The settings for timm's evaluation transform, from the `pretrained_cfg` in a config.json."""

from collections.abc import Mapping
from typing import Any

from triton_letterbox.core import parsers
from triton_letterbox.core.preprocessor import values
from triton_letterbox.core.preprocessor.values import in_levels, parsed
from triton_letterbox.core.presets import Preset

NESTED = "pretrained_cfg"

_FILTERS = {"bilinear": "antialias", "bicubic": "bicubic", "lanczos": "lanczos"}
# timm's transform reads no other key of NESTED, and those that start with test_ only if asked.
_DEFAULTS = {
    "input_size": [3, 224, 224],
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "crop_mode": "center",
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
}


def _canvas(value: object) -> tuple[int, int]:
    if not isinstance(value, list) or len(value) != 3 or value[0] != 3:
        raise ValueError("3 channels, a height and a width")
    return values.side(value[2]), values.side(value[1])


def _image_size(value: object) -> tuple[int, int]:
    height, width = value if isinstance(value, list) and len(value) == 2 else (value, value)
    return values.side(width), values.side(height)


def read(root: Mapping[str, Any]) -> tuple[Preset, dict[str, Any]]:
    """Return the preset and the canvas of a config.json. Raises ValueError."""
    if not isinstance(root[NESTED], dict):
        raise ValueError(f"{NESTED} must be a JSON object")
    config = {key: root[NESTED].get(key) or default for key, default in _DEFAULTS.items()}
    width, height = parsed(config, "input_size", _canvas)
    # These arguments of the model's class replace parts of `input_size` as timm loads the config.
    arguments = root["model_args"] if isinstance(root.get("model_args"), dict) else {}
    if arguments.get("in_chans") not in (None, 3):
        raise ValueError(f"in_chans must be 3, not {arguments['in_chans']!r}")
    is_free = arguments.get("dynamic_img_size") or arguments.get("use_naflex")
    is_free = is_free or arguments.get("strict_img_size") is False
    if arguments.get("img_size") and root[NESTED].get("fixed_input_size") and not is_free:
        width, height = parsed(arguments, "img_size", _image_size)
    fraction = parsed(config, "crop_pct", values.crop_fraction)
    if config["crop_mode"] == "squash":
        fit = "squash" if fraction < 1 else "stretch"
    elif config["crop_mode"] == "center" and width == height:
        fit = "crop"
    else:
        raise ValueError(
            f"crop_mode must be squash, or center with a square input_size, not "
            f"{config['crop_mode']!r} with {[3, height, width]}"
        )
    preset = values.THROUGH_PILLOW._replace(
        fit=fit,
        crop_fraction=fraction,
        filter=_FILTERS[parsed(config, "interpolation", parsers.choice(_FILTERS))],
        mean=in_levels(config, "mean", 255),
        std=in_levels(config, "std", 255),
        rescale_first=True,
        exif=False,
    )
    return preset, {"width": width, "height": height}
