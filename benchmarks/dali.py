"""NVIDIA DALI: the letterbox pipeline that users write, and the fastest one that we know."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, math, types

from benchmarks import crafted
from benchmarks.timing import SCREENING_SHARE, WINDOWS, Setting, Speed, Trial, speed_of
from triton_letterbox.core.settings import Settings

_SIDE, _FILL = 640, 114
_DEFAULTS = Settings()
_MOST_MEAN_LEVELS_OFF = 25  # DALI filters and centres a little differently
_LOADS = (0.9, 1.0, 0.65)  # values of hw_decoder_load
# With a batch that takes longer than this, DALI's other stages and threads are idle nearly always.
# Neither a deeper queue nor a core left to them can help.
_SLOW_BATCH_S = 0.08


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


def _fastest(
    files: Any,
    device: str,
    settings: Settings = _DEFAULTS,
    cpu_decoder: bool = False,
    **decoder: float,
) -> Any:
    """The nearest that it comes to these settings. `cpu_decoder` uploads decoded pictures."""
    image = fn.decoders.image(files, device="cpu" if cpu_decoder else device, **decoder)
    if cpu_decoder and device != "cpu":
        image = image.gpu()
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
    outputs: list[Any] = []

    def step() -> None:
        outputs.clear()
        outputs.extend(pipeline.run())  # given no stream, it waits for the outputs

    yield step
    image = np.array(outputs[0][len(arrays) - 1].as_cpu())
    outputs.clear()
    levels = np.abs(image - trial.expected[-1]).mean() * max(Settings.parse(trial.settings).std)
    if levels > _MOST_MEAN_LEVELS_OFF:
        raise RuntimeError(f"DALI's output is {levels:.1f} levels off on average")


def as_written(trial: Trial, **options: Any) -> AbstractContextManager[Any]:
    return _running(trial, _as_written, **options)


def fastest(trial: Trial, **options: Any) -> AbstractContextManager[Any]:
    graph = functools.partial(_fastest, settings=Settings.parse(trial.settings))
    return _running(trial, graph, **options)


def _setting(start: Callable[..., Any], **options: Any) -> Setting:
    return Setting(start, options, prefetched=options["depth"])


def contenders(trial: Trial) -> dict[str, list[Setting]]:
    if len(trial.files) == 1:  # which goes either to the JPEG engines or not
        choices = itertools.product((1, 4), (2, 4), (0.0, 1.0))
    else:
        choices = itertools.product((4, 14), (2, 4), _LOADS)
    plain = {"DALI as written": [_setting(as_written, threads=4, depth=2)]}
    best = [
        _setting(fastest, threads=threads, depth=depth, hw_decoder_load=load)
        for threads, depth, load in choices
    ]
    return ({} if trial.settings else plain) | {"DALI at its best": best}


def load(on_gpu: bool) -> None:
    """Run one small image, so that DALI's libraries and its CUDA context are ready."""
    files = [np.frombuffer(crafted.picture("JPEG"), np.uint8)]
    _pipeline(_fastest, lambda: files, 1, 0 if on_gpu else None, threads=1, depth=1).run()


def at_its_best(trial: Trial, kind: str, cores: int) -> tuple[dict[str, Any], Speed]:
    """Return the best options for this kind of workload on so many cores, and their speed.

    It changes one option at a time, and keeps each change that helps.
    """
    best: dict[str, Any] = {"threads": cores, "depth": 2}
    changes: list[dict[str, Any]] = []
    if trial.on_gpu and kind in ("png", "webp"):
        changes.append({"cpu_decoder": True})
    elif trial.on_gpu and kind != "progressive":
        best["hw_decoder_load"] = _LOADS[0]
        changes += [{"hw_decoder_load": load} for load in _LOADS[1:]]

    screening = [trial.window_s * SCREENING_SHARE]
    speed = speed_of(trial, _setting(fastest, **best), screening)
    if speed.steps_per_second > 1 / _SLOW_BATCH_S:
        changes += [{"depth": 4}] + [{"threads": cores - 1}] * (cores > 1)
    for change in changes:
        rival = speed_of(trial, _setting(fastest, **best | change), screening)
        if rival.steps_per_second > speed.steps_per_second:
            best, speed = best | change, rival
    # Slow batches may have filled a whole window already. Any luck in that is in DALI's favour.
    if speed.seconds < trial.window_s:
        speed = speed_of(trial, _setting(fastest, **best), [trial.window_s] * WINDOWS)
    return best, speed
