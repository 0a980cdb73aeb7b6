"""The settings for one of Transformers' Pillow processors, from its preprocessor_config.json."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from triton_letterbox.core import parsers
from triton_letterbox.core.preprocessor import processors, values
from triton_letterbox.core.preprocessor.values import in_levels, parsed
from triton_letterbox.core.presets import Preset

NESTED = "image_processor"  # in the processor_config.json of a model that also takes text

_FILTERS = {1: "lanczos", 2: "antialias", 3: "bicubic"}  # by Pillow's numbers
_SIZE_KEYS = (
    {"height", "width"},
    {"shortest_edge"},
    {"shortest_edge", "longest_edge"},
    {"max_height", "max_width"},
)
_CONVNEXT_STRETCHES_FROM = 384
_INSTEAD = "give the geometry and colour settings in place of preprocessor"

Config = Mapping[str, Any]
Sides = dict[str, int]


def read(config: Config, folder: Path, chosen: Mapping[str, Any]) -> tuple[Preset, dict[str, Any]]:
    """Return a config's preset, and its canvas and background. Raises ValueError.

    `folder` holds the config, and `chosen` are the settings that will override these.
    """
    if isinstance(config.get(NESTED), dict):
        config = config[NESTED]
    elif "model_type" in config:
        raise ValueError("it describes a model: give its folder, or its preprocessor_config.json")
    config = _with_defaults(config, _class_of(config, folder))
    preset = values.THROUGH_PILLOW._replace(
        filter=parsed(config, "resample", _filter), **_normalisation(config)
    )
    preset, canvas = _geometry(config, preset, chosen)
    return preset, canvas | ({"background": (255, 255, 255)} if config["do_convert_rgb"] else {})


def _class_of(config: Config, folder: Path) -> str:
    """Return the processor's key in `processors.DEFAULTS`, found as Transformers finds it."""
    if given := config.get("image_processor_type") or config.get("feature_extractor_type"):
        name = re.sub(r"(ImageProcessor(Fast|Pil)?|FeatureExtractor)$", "", str(given))
    else:
        model = folder / "config.json"
        given = values.read_json(model).get("model_type") if model.is_file() else None
        if not given:
            raise ValueError(
                "it does not name its class: put the model's config.json beside it, or add an "
                'image_processor_type such as "ViTImageProcessor"'
            )
        name = processors.BY_MODEL_TYPE.get(str(given), "")
    if name not in processors.DEFAULTS:
        raise ValueError(
            f"the steps of {given!r} are not known, only those of the processors "
            f"{', '.join(processors.DEFAULTS)}: {_INSTEAD}"
        )
    return name


def _with_defaults(config: Config, name: str) -> dict[str, Any]:
    """Complete a config from its class. Raises ValueError for a key that may change pixels."""
    defaults = processors.COMMON | processors.DEFAULTS[name]
    switches = [key for key, value in defaults.items() if isinstance(value, bool)]
    used = {key: config[key] for key in config if key not in processors.UNREAD.get(name, set())}
    given = {key: value for key, value in used.items() if value is not None}
    # To Transformers, a switch that is null is off, and does not take the class's default.
    given |= {key: False for key in switches if key in used and used[key] is None}
    if "pad_and_return_pixel_mask" in given:  # DETR's older name
        given.setdefault("do_pad", given.pop("pad_and_return_pixel_mask"))
    for key, value in given.items():
        is_idle = value is False or (key, value) == ("data_format", "channels_first")
        if not (key in defaults or key in processors.WITHOUT_EFFECT or key[:1] == "_" or is_idle):
            raise ValueError(
                f"its key {key!r} may change the pixels, and is not supported: {_INSTEAD}"
            )
    complete = defaults | {key: given[key] for key in given.keys() & defaults.keys()}
    return complete | {key: parsed(complete, key, _switch) for key in switches}


def _switch(value: object) -> bool:
    if value not in (True, False):  # to Python, the text "false" is true
        raise ValueError("true or false")
    return bool(value)


def _filter(value: object) -> str:
    if not isinstance(value, int) or value not in _FILTERS:
        raise ValueError("1 (Lanczos), 2 (bilinear) or 3 (bicubic)")
    return _FILTERS[value]


def _normalisation(config: Config) -> dict[str, Any]:
    """Return `mean`, `std` and `rescale_first`."""
    factor = 1.0
    if config["do_rescale"]:
        factor = 1 / parsed(config, "rescale_factor", parsers.real(1 / 65535, 100))
    if not config["do_normalize"]:
        config = {"image_mean": 0, "image_std": 1}
    return {
        "mean": in_levels(config, "image_mean", factor),
        "std": in_levels(config, "image_std", factor),
        "rescale_first": factor == 255,
    }


def _sides(config: Config, key: str, is_square: bool = True) -> Sides:
    """Return a size in its form with names. A bare number is a square or else the short side."""

    def parse(size: object) -> Sides:
        if isinstance(size, list) and len(size) == 2:
            size = {"height": size[0], "width": size[1]}
        elif not isinstance(size, dict) and is_square:
            size = {"height": size, "width": size}
        elif not isinstance(size, dict):
            size = {"shortest_edge": size, "longest_edge": config.get("max_size")}
        sides = {name: values.side(side) for name, side in size.items() if side is not None}
        allowed = _SIZE_KEYS if key == "size" else _SIZE_KEYS[:1]
        if sides.keys() not in allowed:
            raise ValueError("given by " + ", or ".join(" and ".join(sorted(k)) for k in allowed))
        return sides

    return parsed(config, key, parse)


def _geometry(config: Config, preset: Preset, chosen: Mapping[str, Any]) -> tuple[Preset, Sides]:
    """Return the preset with its `fit` and what goes with that, and the canvas if it is fixed."""
    size = _sides(config, "size", config["default_to_square"]) if config["do_resize"] else {}
    padded = _sides(config, "pad_size") if config["do_pad"] and config["pad_size"] else {}
    if "crop_pct" in config and size:
        preset, canvas = _convnext(config, preset, size)
    elif config["do_center_crop"]:
        preset, canvas = _cropped(config, preset, size)
    elif "width" in size:
        preset, canvas = preset._replace(fit="stretch"), size
    else:
        return _varying(preset, size, padded, chosen)
    if padded and padded != canvas:
        raise ValueError(f"padding a picture of one size to pad_size is not supported: {_INSTEAD}")
    return preset, canvas


def _convnext(config: Config, preset: Preset, size: Sides) -> tuple[Preset, Sides]:
    if size.keys() != {"shortest_edge"} or config["do_center_crop"]:
        raise ValueError("with crop_pct, size must be a shortest_edge, and do_center_crop off")
    side = size["shortest_edge"]
    if side >= _CONVNEXT_STRETCHES_FROM:
        preset = preset._replace(fit="stretch")
    else:
        fraction = parsed(config, "crop_pct", values.crop_fraction)
        preset = preset._replace(fit="crop", crop_fraction=fraction, anchor="centre_floor")
    return preset, {"width": side, "height": side}


def _cropped(config: Config, preset: Preset, size: Sides) -> tuple[Preset, Sides]:
    canvas, fraction = _sides(config, "crop_size"), None
    cropped = canvas["width"], canvas["height"]
    if "width" in size:
        fraction = values.fraction_for(cropped, (size["width"], size["height"]))
    elif size.keys() == {"shortest_edge"}:
        fraction = values.fraction_for(cropped, (size["shortest_edge"], size["shortest_edge"]))
    if fraction is None:
        raise ValueError(
            f"a crop_size of {json.dumps(canvas)} from a size of {json.dumps(size or None)} is not "
            f"supported, only one of the same shape and no larger: {_INSTEAD}"
        )
    fit = "crop" if "shortest_edge" in size else "squash" if fraction < 1 else "stretch"
    return preset._replace(fit=fit, crop_fraction=fraction, anchor="centre_floor"), canvas


def _varying(
    preset: Preset, size: Sides, padded: Sides, chosen: Mapping[str, Any]
) -> tuple[Preset, Sides]:
    """Handle a config that resizes each picture to a size of its own, and then may pad it.

    Transformers pads with zeros after it normalises, and the nearest `fill` to that is the mean.
    """
    red, green, blue = (min(max(round(level), 0), 255) for level in preset.mean)
    preset = preset._replace(anchor="top_left", fill=(red, green, blue))
    if padded and padded == {"width": size.get("max_width"), "height": size.get("max_height")}:
        if preset.fill != preset.mean and "fill" not in chosen:
            raise ValueError(
                "it pads with zeros after it normalises, and no fill gives exactly that: give "
                f"fill={red},{green},{blue} to accept the nearest"
            )
        return preset._replace(fit="contain"), padded
    if "width" not in chosen or "height" not in chosen:
        rule = f"its size {json.dumps(size)}" if size else "do_resize=false"
        raise ValueError(
            f"{rule} gives each picture a size of its own, and a batch needs one canvas: give "
            "width and height (--width, --height), to which pictures are then stretched"
        )
    if padded and "fit" not in chosen:
        raise ValueError("its pad_size is not supported with that size: give fit (--fit) as well")
    return preset._replace(fit="stretch"), {}
