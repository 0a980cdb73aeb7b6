"""Rendering on the GPU for outputs in host memory, a slice of the views at a time."""

from collections.abc import Sequence
from dataclasses import replace

from triton_letterbox.core.views import View, frames_of
from triton_letterbox.render.interface import Pictures, Renderer
from triton_letterbox.render.outputs import OutputBuffers


class StagedRenderer:
    """Serves a batch whose outputs do not fit the GPU budget. It is for one thread at a time.

    Each slice is rendered into the few rows of `staging` and copied from there, so the work has
    finished when `render` returns.
    """

    def __init__(self, on_gpu: Renderer, staging: OutputBuffers) -> None:
        """`staging` is on the GPU, and has the same kinds of array as the outputs will have."""
        self._renderer, self._staging = on_gpu, staging

    def render(self, decoded: Pictures, views: Sequence[View], outputs: OutputBuffers) -> None:
        kinds = outputs.by_kind()
        rows = len(getattr(self._staging, next(iter(kinds))))
        for start in range(0, len(views), rows):
            some, staging = views[start : start + rows], self._staging
            if frames := outputs.frames:
                staging = staging._replace(frames=frames_of([frames[v.row].size for v in some]))
            moved = [replace(view, row=row) for row, view in enumerate(some)]
            self._renderer.render(decoded, moved, staging)
            (decoded.workspace.stream if decoded.workspace else self._renderer).wait()
            for row, view in enumerate(some):
                for kind in kinds:
                    staging.rows(kind, row).get(out=outputs.rows(kind, view.row))

    def wait(self) -> None:
        self._renderer.wait()
