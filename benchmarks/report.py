"""What each part of the benchmark is given, and what it hands back."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple


class Run(NamedTuple):
    workloads: dict[str, list[bytes]]
    batch: int
    window_s: float
    on_gpu: bool
    settings: Mapping[str, Any] = {}  # of the preprocessing
    baseline: Path | None = None  # another checkout to compare with

    def batch_from(self, files: list[bytes]) -> list[bytes]:
        """Return one batch of a workload. A batch of one is its file of median size."""
        if self.batch == 1:
            return [sorted(files, key=len)[len(files) // 2]]
        return list(itertools.islice(itertools.cycle(files), self.batch))

    def jpeg_batches(self) -> dict[str, list[bytes]]:
        return {
            name: list(itertools.islice(itertools.cycle(files), self.batch))
            for name, files in self.workloads.items()
            if not name.startswith("png")
        }


class Table(NamedTuple):
    title: str
    rows: dict[str, dict[str, float]]

    def markdown(self) -> str:
        columns = list(dict.fromkeys(column for row in self.rows.values() for column in row))
        lines = [f"| | {' | '.join(columns)} |", "|---|" + "--:|" * len(columns)]
        for label, row in self.rows.items():
            cells = (_figure(row[column]) if column in row else "" for column in columns)
            lines.append(f"| {label} | {' | '.join(cells)} |")
        return "\n".join([self.title, "", *lines, ""])


def _figure(value: float) -> str:
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"
