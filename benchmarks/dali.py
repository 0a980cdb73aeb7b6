"""NVIDIA DALI: the letterbox pipeline that users write, and the fastest one that we know."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, math, types

from benchmarks.timing import Result, Trial, images_per_second

_SIDE, _FILL = 640, 114
_MOST_MEAN_LEVELS_OFF = 10  # DALI filters and centres a little differently


def _as_written(files: Any, device: str) -> Any:
    """Resize with antialiasing, pad, move to the centre with a warp, then normalise."""
    size = fn.cast(fn.peek_image_shape(files)[:2], dtype=types.FLOAT)
    ratio = _SIDE / math.max(size[0], size[1])
    spare = _SIDE - fn.cast(size * ratio, dtype=types.INT32)
    shift = fn.cast(fn.stack(spare[1], spare[0]) // 2, dtype=types.FLOAT)
    image = fn.resize(fn.decoders.image(files, device=device), size=_SIDE, mode="not_larger")
    image = fn.pad(image, axes=(0, 1), shape=(_SIDE, _SIDE), fill_value=_FILL)
    move = fn.transforms.translation(offset=shift)
    image = fn.warp_affine(image, matrix=move, inverse_map=False, fill_value=_FILL)
    return fn.transpose(fn.cast(image, dtype=types.FLOAT), perm=(2, 0, 1)) / 255


def _fastest(files: Any, device: str, **decoder: float) -> Any:
    image = fn.decoders.image(files, device=device, **decoder)
    image = fn.resize(image, size=_SIDE, mode="not_larger", antialias=False)
    return fn.crop_mirror_normalize(
        image, crop=(_SIDE, _SIDE), out_of_bounds_policy="pad", fill_values=_FILL / 255, std=255.0
    )


def _time(trial: Trial, graph: Callable[..., Any], threads: int, **decoder: float) -> float:
    arrays = [np.frombuffer(file, np.uint8) for file in trial.files]
    pipeline = Pipeline(
        batch_size=len(arrays),
        num_threads=threads,
        device_id=0 if trial.on_gpu else None,
        prefetch_queue_depth=2,
        exec_dynamic=True,
    )
    with pipeline:
        files = fn.external_source(lambda: arrays, dtype=types.UINT8, no_copy=True)
        pipeline.set_outputs(graph(files, "mixed" if trial.on_gpu else "cpu", **decoder))
    pipeline.build()
    rate = images_per_second(trial, pipeline.run)  # given no stream, it waits for the outputs
    images = pipeline.run()[0].as_cpu().as_array()
    levels = np.abs(images - trial.expected).mean() * 255
    if levels > _MOST_MEAN_LEVELS_OFF:
        raise RuntimeError(f"DALI's output is {levels:.1f} levels off on average")
    return rate


def measure(trial: Trial) -> list[Result]:
    results = [Result("DALI as written", "4 threads", _time(trial, _as_written, 4))]
    loads = (0.65, 0.9, 1.0) if trial.files[0].startswith(b"\xff\xd8") else (0.9,)
    for threads, load in itertools.product((4, 14), loads):
        rate = _time(trial, _fastest, threads, hw_decoder_load=load)
        results.append(
            Result("DALI at its best", f"{threads} threads, hw_decoder_load={load}", rate)
        )
    return results
