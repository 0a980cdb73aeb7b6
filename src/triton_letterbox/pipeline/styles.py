"""The geometry and colour settings that some views are rendered by."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

from triton_letterbox.core import colours
from triton_letterbox.core.geometry import Geometry, Size
from triton_letterbox.core.presets import Preset
from triton_letterbox.core.settings import VIEW_SETTINGS, Settings
from triton_letterbox.gpu.cuda import Gpu
from triton_letterbox.render.cpu import CpuRenderer
from triton_letterbox.render.launcher import Launcher
from triton_letterbox.render.outputs import OutputBuffers

_OF_DECODING = ("exif", "background")
_PER_CALL = (*VIEW_SETTINGS, "stride")


class Style:
    """Some settings, with the geometry and the renderers that follow from them."""

    def __init__(self, settings: Settings, gpu: Gpu | None) -> None:
        self.settings, self.gpu = settings, gpu
        self.geometry, self.cpu = Geometry(settings), CpuRenderer(settings)
        colours.warn_of_units(settings)

    @functools.cached_property
    def launcher(self) -> Launcher:
        """Its kernels, which are compiled on first use."""
        assert self.gpu
        with self.gpu.selected():
            return Launcher(self.settings, self.gpu)

    def allocate(
        self,
        count: int,
        on_gpu: bool,
        kinds: Collection[str] = ("images",),
        size: Size | None = None,
    ) -> OutputBuffers:
        """Return new outputs with `count` rows, on a canvas of `size` or else of the settings."""
        size = size or (self.settings.width, self.settings.height)
        if not on_gpu:
            return self.cpu.allocate(count, kinds, size)
        with self.launcher.gpu.selected():
            return self.launcher.allocate(count, kinds, size)


def replaced(settings: Settings, given: Mapping[str, Any]) -> Settings:
    """Return `settings` with the geometry and colour settings of one call. Raises ValueError.

    A preset or a preprocessor replaces every setting that a preset has, and `stride`.
    """
    for name in given:
        if name in _OF_DECODING:
            raise ValueError(f"{name} applies while decoding, so give it to the Letterbox")
        if name not in _PER_CALL:
            raise ValueError(f"a view has no setting {name!r}: it has {', '.join(_PER_CALL)}")
    if not given:
        return settings
    if given.get("preset") or given.get("preprocessor"):
        # The canvas, the tensor's type and its layout stay, unless the preprocessor has a canvas.
        kept = {name: getattr(settings, name) for name in ("dtype", "layout")}
        if not given.get("preprocessor"):
            kept |= {"width": settings.width, "height": settings.height}
        parsed = Settings.parse(kept | {**given})
        return dataclasses.replace(settings, **{name: getattr(parsed, name) for name in _PER_CALL})
    # As elsewhere, None leaves a preset's setting as it is.
    chosen = {
        k: v for k, v in given.items() if v is not None or k not in (*Preset._fields, "preset")
    }
    order = Settings.parse_one("channel_order", chosen.get("channel_order", settings.channel_order))
    if order != settings.channel_order:  # each colour keeps its own mean and std
        chosen = {"mean": settings.mean[::-1], "std": settings.std[::-1]} | chosen
    return dataclasses.replace(settings, **chosen)
