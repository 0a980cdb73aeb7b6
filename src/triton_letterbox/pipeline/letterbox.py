"""`Letterbox`: the engine as a Python callable."""

import functools
import os
import weakref
from collections.abc import Iterable

from triton_letterbox.core.batch import Batch, byte_views
from triton_letterbox.core.metadata import BatchMetadata
from triton_letterbox.core.settings import Settings
from triton_letterbox.core.sources import ImageInput, Source
from triton_letterbox.pipeline.engine import Engine
from triton_letterbox.pipeline.per_process import PerProcess
from triton_letterbox.pipeline.pictures import Pictures
from triton_letterbox.pipeline.styles import Style

_KEPT_STYLES = 32  # the sets of settings for views whose kernels stay loaded


class _Running:
    """The engine of a `Letterbox` in one process, with its styles and the pictures it holds."""

    def __init__(self, settings: Settings) -> None:
        self.engine = Engine(settings, slot_owner_pid=os.getpid())
        self.uses_gpu = self.engine.gpu is not None
        self.pictures: weakref.WeakSet[Pictures] = weakref.WeakSet()
        new_style = functools.partial(Style, gpu=self.engine.gpu)
        self.style_of = functools.lru_cache(_KEPT_STYLES)(new_style)

    def after_fork(self) -> bool:
        for pictures in self.pictures:
            pictures._after_fork(self.uses_gpu)
        self.engine.after_fork()
        return not self.uses_gpu

    def close(self) -> None:
        for pictures in [*self.pictures]:
            pictures.close()
        self.engine.close()


class Letterbox:
    """Turns encoded images and decoded frames into a detector's input, in this process.

    Takes the settings of docs/reference.md as keyword arguments. It raises ValueError for a bad
    setting, and RuntimeError if the device or the decoders asked for cannot run. A pickle carries
    the settings, and its copy starts on first use.

        with Letterbox(width=640, height=640) as letterbox:
            batch = letterbox([jpeg_bytes, png_bytes, rgb_frame])
    """

    def __init__(self, **settings: object) -> None:
        self._running = PerProcess("Letterbox", _Running, Settings.parse(settings))
        self._running.get()

    @property
    def _engine(self) -> Engine:
        return self._running.get().engine

    def __call__(self, files: Iterable[ImageInput]) -> Batch:
        """Preprocess a batch. Safe from several threads, and the result is the caller's to keep.

        Each image is a file's bytes, or an RGB frame: a uint8 array [H, W, 3] of NumPy, CuPy or a
        library that has DLPack. Anything else raises TypeError. A bad image raises nothing:
        `errors` says which and why.
        """
        views = byte_views(files)
        with self._running.calls:
            return self._engine.with_fallback(functools.partial(self._process, views))

    def _process(self, files: list[Source], on_gpu: bool) -> Batch:
        engine = self._engine
        plan = engine.plan(files)
        size = plan.frames[0].size if plan.frames else None
        outputs = engine.allocate(len(files), on_gpu, size=size)
        with engine.submit(plan, outputs) as submission:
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
        with self._running.calls:
            running = self._running.get()
            plan = running.engine.plan_to_hold(views)
            pictures = Pictures(running.engine, plan, running.style_of)
            running.pictures.add(pictures)
        return pictures

    def close(self) -> None:
        """Wait for the calls in progress, then close any pictures, and free the decoders."""
        self._running.close()

    def __enter__(self) -> "Letterbox":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _as_batch(images: object, metadata: BatchMetadata) -> Batch:
    return Batch(images, metadata.shift, metadata.scale, metadata.source_size, metadata.errors)
