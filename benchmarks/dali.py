"""NVIDIA DALI: the letterbox pipeline that users write, and the fastest one that we know."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, math, types

from benchmarks.timing import Setting, Trial
from triton_letterbox.core.settings import Settings

_SIDE, _FILL = 640, 114
_DEFAULTS = Settings()
_MOST_MEAN_LEVELS_OFF = 25  # DALI filters and centres a little differently


def four_outputs(files: Any, device: str) -> tuple[Any, ...]:
    """Resize with antialiasing, pad, move to the centre with a warp, then normalise."""
    size = fn.cast(fn.peek_image_shape(files)[:2], dtype=types.FLOAT)
    ratio = _SIDE / math.max(size[0], size[1])
    spare = _SIDE - fn.cast(size * ratio, dtype=types.INT32)
    shift = fn.cast(fn.stack(spare[1], spare[0]) // 2, dtype=types.FLOAT)
    image = fn.resize(fn.decoders.image(files, device=device), size=_SIDE, mode="not_larger")
    image = fn.pad(image, axes=(0, 1), shape=(_SIDE, _SIDE), fill_value=_FILL)
    move = fn.transforms.translation(offset=shift)
    image = fn.warp_affine(image, matrix=move, inverse_map=False, fill_value=_FILL)
    bgr = fn.color_space_conversion(image, image_type=types.BGR, output_type=types.RGB)
    tensor = fn.transpose(fn.cast(image, dtype=types.FLOAT), perm=(2, 0, 1)) / 255
    return bgr, tensor, shift, fn.reshape(ratio, shape=[1])


def _as_written(files: Any, device: str) -> Any:
    return four_outputs(files, device)[1]


def _fastest(files: Any, device: str, settings: Settings = _DEFAULTS, **decoder: float) -> Any:
    """The nearest that it comes to these settings."""
    image = fn.decoders.image(files, device=device, **decoder)
    side = settings.width
    mode = {"contain": "not_larger", "stretch": "stretch", "crop": "not_smaller"}[settings.fit]
    size, antialias = side / settings.crop_fraction, settings.filter != "linear"
    return fn.crop_mirror_normalize(
        fn.resize(image, size=size, mode=mode, antialias=antialias),
        crop=(side, side),
        out_of_bounds_policy="pad",
        fill_values=_FILL / 255,
        mean=settings.mean,
        std=settings.std,
    )


def _pipeline(
    graph: Callable[..., Any],
    source: Callable[[], Any] | None,
    batch: int,
    gpu: int | None,
    threads: int,
    depth: int,
    **decoder: float,
) -> Any:
    pipeline = Pipeline(
        batch_size=batch,
        num_threads=threads,
        device_id=gpu,
        prefetch_queue_depth=depth,
        exec_dynamic=True,
    )
    with pipeline:
        files = fn.external_source(source, name="files", dtype=types.UINT8, no_copy=True)
        pipeline.set_outputs(graph(files, "cpu" if gpu is None else "mixed", **decoder))
    pipeline.build()
    return pipeline


def served_pipeline(batch: int, gpu: int | None, threads: int) -> Any:
    """The fastest graph, for calls of `run(files=...)`."""
    return _pipeline(_fastest, None, batch, gpu, threads, depth=1, hw_decoder_load=0.9)


@contextmanager
def _running(trial: Trial, graph: Callable[..., Any], **options: Any) -> Iterator[Any]:
    arrays = [np.frombuffer(file, np.uint8) for file in trial.files]
    pipeline = _pipeline(graph, lambda: arrays, len(arrays), 0 if trial.on_gpu else None, **options)
    yield pipeline.run  # given no stream, it waits for the outputs
    image = np.array(pipeline.run()[0].as_cpu()[len(arrays) - 1])
    levels = np.abs(image - trial.expected[-1]).mean() * max(Settings.parse(trial.settings).std)
    if levels > _MOST_MEAN_LEVELS_OFF:
        raise RuntimeError(f"DALI's output is {levels:.1f} levels off on average")


def as_written(trial: Trial, **options: Any) -> AbstractContextManager[Any]:
    return _running(trial, _as_written, **options)


def fastest(trial: Trial, **options: Any) -> AbstractContextManager[Any]:
    graph = functools.partial(_fastest, settings=Settings.parse(trial.settings))
    return _running(trial, graph, **options)


def contenders(trial: Trial) -> dict[str, list[Setting]]:
    if not trial.files[0].startswith(b"\xff\xd8"):
        choices = [(14, 2, 0.9)]
    elif len(trial.files) == 1:  # which goes either to the JPEG engines or not
        choices = list(itertools.product((1, 4), (2, 4), (0.0, 1.0)))
    else:
        choices = list(itertools.product((4, 14), (2, 4), (0.65, 0.9, 1.0)))
    names = ("threads", "depth", "hw_decoder_load")
    plain = {"DALI as written": [Setting(as_written, {"threads": 4, "depth": 2})]}
    best = [Setting(fastest, dict(zip(names, choice, strict=True))) for choice in choices]
    return ({} if trial.settings else plain) | {"DALI at its best": best}
