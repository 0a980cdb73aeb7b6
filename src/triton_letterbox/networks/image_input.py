"""Which input of an ONNX file takes the images, and what its type and shape fix."""

from collections.abc import Mapping
from typing import Any

from triton_letterbox.core.settings import DTYPES, DetectSettings
from triton_letterbox.networks.interface import MASK, SIZES
from triton_letterbox.networks.onnx_file import OnnxFile, Shape
from triton_letterbox.networks.role import Role


def name_of(file: OnnxFile, chosen: Mapping[str, Any]) -> str:
    """Return the name of the image input. Raises ValueError if we cannot feed the file."""
    who, inputs = repr(str(file.path)), file.inputs
    listed = ", ".join(f"{name!r} {tensor}" for name, tensor in inputs.items()) or "nothing"
    name = DetectSettings.parse_one("detector_input", chosen.get("detector_input"))
    if name and name not in inputs:
        raise ValueError(f"{who} has no input {name!r}: it takes {listed}")
    # An input with no declared shape may have any.
    likely = [n for n in inputs if n not in (SIZES, MASK) and len(inputs[n].shape) in (0, 4)]
    name = name or next(iter(likely), None)
    if name not in likely:
        raise ValueError(
            f"{who} is not a model of images, which takes [batch, 3, height, width] or "
            f"[batch, height, width, 3]: it takes {listed}"
        )
    if others := [each for each in inputs if each not in (name, SIZES, MASK)]:
        raise ValueError(
            f"{who} also needs {others[0]!r}, and beside the image it can get only {SIZES} and "
            f"{MASK}: export it without that input"
        )
    if inputs[name].dtype not in DTYPES.values():
        raise ValueError(
            f"{who} takes {listed}, and we make float32, float16 or uint8: export it again"
        )
    return str(name)


def shape_of(file: OnnxFile, name: str) -> Shape:
    """Return the four dimensions of the image input."""
    return file.inputs[name].shape or (None,) * 4


def layouts(shape: Shape) -> list[str]:
    """Return the layouts in which a shape without its batch may have 3 channels."""
    channels = {"nchw": shape[0], "nhwc": shape[-1]}
    if sure := [layout for layout, size in channels.items() if size == 3]:
        return sure
    if any(isinstance(size, int) and size <= 4 for size in channels.values()):
        return []  # That is the number of its channels.
    named = [layout for layout, size in channels.items() if "channel" in str(size).lower()]
    return named or [layout for layout, size in channels.items() if not isinstance(size, int)]


def fixed_canvas(shape: Shape, layout: str) -> dict[str, int]:
    """Return those of `width` and `height` that a shape without its batch fixes."""
    height, width = shape[1:] if layout == "nchw" else shape[:2]
    sides = {"width": width, "height": height}
    return {side: size for side, size in sides.items() if isinstance(size, int)}


def fixed_settings(
    file: OnnxFile, name: str, chosen: Mapping[str, Any], usual_layout: str | None, role: Role
) -> dict[str, Any]:
    """Return the settings that the input fixes. Raises ValueError if `chosen` differs from them.

    `usual_layout` is the exporter's, if that is known, and counts where the shape allows both.
    """
    tensor, shape = file.inputs[name], shape_of(file, name)[1:]
    takes, possible = f"{str(file.path)!r} takes {name!r} as {tensor}", layouts(shape)
    if not possible:
        raise ValueError(f"{takes}, and we make images of 3 channels: export it for those")
    layout = DetectSettings.parse_one("layout", chosen["layout"]) if "layout" in chosen else None
    layout = possible[0] if len(possible) == 1 else layout or usual_layout
    if not layout:
        option = role.option("layout")
        raise ValueError(f"{takes}, which does not show the channels: give {option} nchw or nhwc")
    dtype = next(word for word, each in DTYPES.items() if each == tensor.dtype)
    fixed = {"dtype": dtype, "layout": layout, **fixed_canvas(shape, layout)}
    for setting in sorted(fixed.keys() & chosen.keys()):
        if DetectSettings.parse_one(setting, chosen[setting]) != fixed[setting]:
            raise ValueError(
                f"{takes}, so {role.setting(setting)} cannot be {chosen[setting]}: leave that out, "
                "or export the model again"
            )
    if DetectSettings.parse_one("stride", chosen.get("stride")) and {"width", "height"} & {*fixed}:
        raise ValueError(f"{takes}, and stride needs a free width and height: leave it out")
    return fixed
