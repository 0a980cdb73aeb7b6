"""The default decoders beside `decoders=cpu`, on the PNG files that suit a GPU least."""

import functools
from collections.abc import Mapping

import numpy as np

from benchmarks import ours, workloads
from benchmarks.patterns import PATTERNS
from benchmarks.report import Cell, Run, Table, show_progress
from benchmarks.slow_pngs import SLOW_PNGS
from benchmarks.timing import Trial, in_turns
from triton_letterbox import Letterbox

PHOTOGRAPHS = "png-1080p"

_DEFAULT, _CPU = "Default", "decoders=cpu"
_PATTERNS, _FILES_OF_EACH = ("flat", "noise", "screenshot"), 4
_CALLERS = 2  # for batches, so that the CPU's workers do not wait for a batch's last image
_ROUNDS = 3
_ALONE_SHARE = 0.4  # of a window, which still holds many calls with one image

Sides = Mapping[str, Letterbox]
Row = dict[str, Cell]


def _drawn(pattern: str, seed: int, width: int = 1920, height: int = 1080) -> bytes:
    return workloads.png_by_pillow(PATTERNS[pattern](width, height, np.random.default_rng(seed)))


def _pictures(run: Run) -> dict[str, list[bytes]]:
    with workloads.on_all_cores() as pool:
        drawing = {
            name: pool.map(_drawn, [name] * _FILES_OF_EACH, range(_FILES_OF_EACH))
            for name in _PATTERNS
        }
        drawn = {name: list(files) for name, files in drawing.items()}
    return {"photograph": run.workloads[PHOTOGRAPHS], **drawn}


def _rates(sides: Sides, files: list[bytes], callers: int, window_s: float) -> dict[str, float]:
    steps = {name: functools.partial(letterbox, files) for name, letterbox in sides.items()}
    return in_turns(steps, callers, window_s, _ROUNDS)


def _batch_row(sides: Sides, trial: Trial) -> Row:
    rates = _rates(sides, trial.files, _CALLERS, trial.window_s)
    decoders = {name: ours.check(letterbox, trial) for name, letterbox in sides.items()}
    row: Row = {name: len(trial.files) * rate for name, rate in rates.items()}
    return row | {"Speed-up": rates[_DEFAULT] / rates[_CPU], "Decoder": decoders[_DEFAULT]}


def _alone_row(sides: Sides, file: bytes, run: Run) -> Row:
    """Time one file, which may be a bad one. Both sides must give the same answer."""
    rates = _rates(sides, [file], 1, run.window_s * _ALONE_SHARE)
    batch, decoder = ours.with_decoders(sides[_DEFAULT], [file])
    reference = sides[_CPU]([file])
    code, expected_code = (each.errors[0] and each.errors[0].code for each in (batch, reference))
    images, expected = (ours.on_host(each, run.on_gpu) for each in (batch, reference))
    if code != expected_code or not np.array_equal(images, expected):
        raise RuntimeError(f"{decoder} ({code}) and cpu ({expected_code}) give different results")
    row: Row = {name: 1e3 / rate for name, rate in rates.items()}
    outcome = f"{decoder}, as {code}" if code else decoder
    return row | {"Speed-up": rates[_DEFAULT] / rates[_CPU], "Decoder": outcome}


def beside_the_cpu(run: Run) -> list[Table]:
    pictures = _pictures(run)
    trials = ours.trials({name: run.batch_from(files) for name, files in pictures.items()}, run)
    alone = {name: run._replace(batch=1).batch_from(files)[0] for name, files in pictures.items()}
    alone["noise of 64 x 64"] = _drawn("noise", 0, 64, 64)
    batches: dict[str, Row] = {}
    singles: dict[str, Row] = {}
    threads = ours.many_threads()
    with (
        ours.opened(run.on_gpu, decoder_threads=threads) as default,
        ours.opened(run.on_gpu, decoder_threads=threads, decoders="cpu") as cpu,
    ):
        sides = {_DEFAULT: default, _CPU: cpu}
        for name, trial in trials.items():
            batches[name] = _batch_row(sides, trial)
            show_progress(f"{name}, images per second", batches[name])
        for name in (*alone, *SLOW_PNGS):
            singles[name] = _alone_row(sides, alone.get(name) or SLOW_PNGS[name](), run)
            show_progress(f"{name}, ms alone", singles[name])
    title = f"Images per second of 1080p PNG, at batch {run.batch} from {_CALLERS} threads"
    return [Table(f"{title}, with {threads} workers", batches), Table("ms for one PNG", singles)]
