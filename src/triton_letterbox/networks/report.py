"""The lines that tell a user how their model will be used, and where each fact came from."""

from collections.abc import Mapping
from dataclasses import fields

from triton_letterbox.core.presets import PRESETS, Preset
from triton_letterbox.core.selection import Names
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.networks.interface import DetectorSpec
from triton_letterbox.networks.role import DETECTOR, Role

GIVEN, SHAPES = "your settings", "its shapes"
_NAMES_SHOWN = 3
_SIDEWAYS = (
    "As in its training, EXIF rotation is ignored, so a phone's photograph may be seen sideways. "
    "--exif true turns it upright."
)


def lines(
    title: str,
    settings: DetectSettings,
    spec: DetectorSpec,
    names: Names,
    sources: Mapping[str, str],
    note: str = "",
) -> list[str]:
    """Return the report. `sources` tells where each setting came from, and "names" and "batch"."""
    preset, role = PRESETS[settings.preset], spec.role
    pixels = [name for name in Preset._fields if getattr(settings, name) != getattr(preset, name)]
    pixels += [name for name in Preset._fields if sources.get(name) == GIVEN and name not in pixels]
    if settings.dtype == "uint8":  # which is not normalised
        pixels = [name for name in pixels if name not in ("mean", "std", "rescale_first")]
    if role is not DETECTOR:  # Its crops come from the detector's picture.
        pixels = [name for name in pixels if name != "exif"]
    pixels = ["preset"] * ("preset" in sources) + pixels or ["preset"]
    format = [name for name in ("keypoint_shape", "score_activation") if name in sources]
    order = [each.name for each in fields(settings)]

    def listed(these: list[str]) -> list[str]:
        return [f"{name}={settings.text(name)}" for name in sorted(these, key=order.index)]

    rows = {
        "Format": (" ".join([settings.detector_format, *listed(format)]), ["detector_format"]),
        "Canvas": (f"{settings.width} x {settings.height}", ["width", "height"]),
        "Tensor": (f"{settings.dtype}, {settings.layout}", ["dtype"]),
        "Pixels": (" ".join(listed(pixels)), pixels),
        "Classes": (_classes(names, role), ["names"]),
        "Batch": (_batch(spec), ["batch"]),
    }
    if settings.is_raw:
        del rows["Classes"]
    if settings.tile_size:
        rows["Tiles"] = (_tiles(settings), [])
    if settings.second_model:
        classes = f"the classes {settings.second_classes}" if settings.second_classes else "all"
        rows["Crops"] = (f"{settings.second_crop}, of {classes} that it finds", [])
    report = [f"{'Model' if role is DETECTOR else 'Second model'} {title!r}"]
    for label, (text, keys) in rows.items():
        origins = " and ".join(dict.fromkeys(sources[key] for key in keys if sources.get(key)))
        report.append(f"  {label:<8} {text}" + f" (from {origins})" * bool(origins))
    notes = note, _SIDEWAYS * (not settings.exif and sources.get("exif") != GIVEN)
    return report + [f"  {'Note':<8} {each}" for each in notes if each]


def _tiles(settings: DetectSettings) -> str:
    assert settings.tile_size
    width, height = settings.tile_size
    return (
        f"{width} x {height} with an overlap of {settings.text('tile_overlap')}, at most "
        f"{settings.max_tiles:,}{', and the whole picture' * settings.tile_whole}; "
        f"merged by {settings.tile_merge} at {settings.text('tile_merge_threshold')}"
    )


def _classes(names: Names, role: Role) -> str:
    if not names:
        return f"numbers only; {role.option('labels')} FILE gives them names"
    first = [repr(names[number]) for number in sorted(names)[:_NAMES_SHOWN]]
    return f"{len(names):,}: {', '.join(first + ['...'] * (len(names) > _NAMES_SHOWN))}"


def _batch(spec: DetectorSpec) -> str:
    if spec.batch is None:
        return "any size"
    is_padded = spec.sizes and spec.sizes != (1,)
    padding = f", padded to {' or '.join(map(str, spec.sizes))}" if is_padded else ""
    return f"at most {spec.batch} in a call{padding}"
