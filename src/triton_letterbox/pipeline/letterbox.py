"""`Letterbox`: the engine as a Python callable."""

import functools
import os
import weakref
from collections.abc import Iterable

from triton_letterbox.core.batch import Batch, byte_views
from triton_letterbox.core.metadata import BatchMetadata
from triton_letterbox.core.settings import Settings
from triton_letterbox.core.sources import ImageInput, Source
from triton_letterbox.pipeline.calls import OpenCalls
from triton_letterbox.pipeline.engine import Engine
from triton_letterbox.pipeline.pictures import Pictures
from triton_letterbox.pipeline.styles import Style

_KEPT_STYLES = 32  # the sets of settings for views whose kernels stay loaded


class Letterbox:
    """Turns encoded images and decoded frames into a detector's input, in this process.

    Takes the settings of docs/reference.md as keyword arguments. It raises ValueError for a bad
    setting, and RuntimeError if the device or the decoders asked for cannot run.

        with Letterbox(width=640, height=640) as letterbox:
            batch = letterbox([jpeg_bytes, png_bytes, rgb_frame])
    """

    def __init__(self, **settings: object) -> None:
        self._engine = Engine(Settings.parse(settings), slot_owner_pid=os.getpid())
        self._calls = OpenCalls("Letterbox")
        self._pictures: weakref.WeakSet[Pictures] = weakref.WeakSet()
        new_style = functools.partial(Style, gpu=self._engine.gpu)
        self._style_of = functools.lru_cache(_KEPT_STYLES)(new_style)
        _OPEN.add(self)

    def __call__(self, files: Iterable[ImageInput]) -> Batch:
        """Preprocess a batch. Safe from several threads, and the result is the caller's to keep.

        Each image is a file's bytes, or an RGB frame: a uint8 array [H, W, 3] of NumPy, CuPy or a
        library that has DLPack. Anything else raises TypeError. A bad image raises nothing:
        `errors` says which and why.
        """
        views = byte_views(files)
        with self._calls:
            return self._engine.with_fallback(functools.partial(self._process, views))

    def _process(self, files: list[Source], on_gpu: bool) -> Batch:
        plan = self._engine.plan(files)
        size = plan.frames[0].size if plan.frames else None
        outputs = self._engine.allocate(len(files), on_gpu, size=size)
        with self._engine.submit(plan, outputs) as submission:
            expected = submission.metadata()
            batch = _as_batch(outputs.images, expected)  # while the GPU works
            submission.collect()
        metadata = submission.metadata()
        return batch if metadata is expected else _as_batch(outputs.images, metadata)

    def decode(self, files: Iterable[ImageInput]) -> Pictures:
        """Decode a batch once, and hold its pictures for any number of tiles, crops and warps.

        It takes what a call takes, and copies any frames. The pictures count against the budgets
        until they are closed or collected, and an image that finds no room is `out_of_memory`.

            with letterbox.decode(files) as pictures:
                crops = pictures.crops(boxes, preset="imagenet", width=224, height=224)
        """
        views = byte_views(files)
        with self._calls:
            pictures = Pictures(self._engine, self._engine.plan_to_hold(views), self._style_of)
            self._pictures.add(pictures)
        return pictures

    def close(self) -> None:
        """Wait for the calls in progress, then close any pictures, and free the decoders."""
        with self._calls.closing():
            for pictures in [*self._pictures]:
                pictures.close()
            self._engine.close()
        _OPEN.discard(self)

    def __enter__(self) -> "Letterbox":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _as_batch(images: object, metadata: BatchMetadata) -> Batch:
    return Batch(images, metadata.shift, metadata.scale, metadata.source_size, metadata.errors)


_OPEN: weakref.WeakSet[Letterbox] = weakref.WeakSet()


def _after_fork() -> None:
    """Make each open `Letterbox` usable in a forked child, such as a data loader's worker."""
    for letterbox in _OPEN:
        letterbox._calls.reset()
        letterbox._engine.after_fork()
        for pictures in letterbox._pictures:
            pictures._calls.reset()


os.register_at_fork(after_in_child=_after_fork)
