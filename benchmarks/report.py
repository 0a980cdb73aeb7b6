"""What each part of the benchmark is given, and what it hands back."""

import itertools
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.workloads import BASELINE

Cell = float | str
Rows = dict[str, dict[str, Cell]]

FAILED = "Failed with"


class Run(NamedTuple):
    workloads: dict[str, list[bytes]]
    batch: int
    window_s: float
    on_gpu: bool
    settings: Mapping[str, Any] = {}  # in place of the defaults
    baseline: Path | None = None  # another checkout to compare with
    cores: tuple[int, ...] = ()  # the numbers of cores that the part `traffic` gives each side
    with_dali: bool = True  # in the part `traffic`
    models: tuple[Path, ...] = ()  # ONNX files
    instances: tuple[int, ...] = ()  # the counts to serve the first with, in place of the default
    second_model: Path | None = None  # an ONNX file, for the part `second`
    files: int = 0  # on disk, for the parts that time a job

    @property
    def device(self) -> str:
        return "cuda" if self.on_gpu else "cpu"

    def batch_from(self, files: list[bytes]) -> list[bytes]:
        """Return one batch of a workload. A batch of one is its file of median size."""
        if self.batch == 1:
            return [sorted(files, key=len)[len(files) // 2]]
        return list(itertools.islice(itertools.cycle(files), self.batch))

    def batches(self) -> dict[str, list[bytes]]:
        return {name: self.batch_from(files) for name, files in self.workloads.items()}

    def jpeg_batches(self) -> dict[str, list[bytes]]:
        """Return a batch of each workload that is plain baseline JPEG."""
        return {name: files for name, files in self.batches().items() if name in BASELINE}


class Table(NamedTuple):
    title: str
    rows: Mapping[str, Mapping[str, Cell]]

    def markdown(self) -> str:
        columns = list(dict.fromkeys(column for row in self.rows.values() for column in row))
        lines = [f"| | {' | '.join(columns)} |", "|---|" + "--:|" * len(columns)]
        for label, row in self.rows.items():
            cells = (_figure(row[column]) if column in row else "" for column in columns)
            lines.append(f"| {label} | {' | '.join(cells)} |")
        return "\n".join([self.title, "", *lines, ""])


def show_progress(label: str, row: Mapping[str, Cell]) -> None:
    """Print a row as soon as it is known, so that a run that is cut short still gives figures."""
    cells = "; ".join(f"{column}: {_figure(value)}" for column, value in row.items())
    print(f"{label}: {cells}", file=sys.stderr, flush=True)


def add_row(rows: Rows, label: str, measure: Callable[[], Mapping[str, Cell]]) -> None:
    """Measure a row and show it. A failure costs only that row, which then names the error."""
    try:
        rows[label] = dict(measure())
    except Exception as error:
        traceback.print_exc()
        rows[label] = {FAILED: type(error).__name__}
    show_progress(label, rows[label])


def _figure(value: Cell) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"
