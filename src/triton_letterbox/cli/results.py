"""The folder that `run` writes."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from triton_letterbox.batch import Batch
from triton_letterbox.cli.inputs import Problem
from triton_letterbox.presets import Preset

FOLDERS = ("tensors", "previews")


class Results:
    """results.jsonl has a line per input, and names its files relative to the folder."""

    def __init__(self, folder: Path, preset: Preset) -> None:
        self._folder, self._preset = folder, preset
        for name in FOLDERS:
            (folder / name).mkdir(parents=True, exist_ok=True)
        self._lines = (folder / "results.jsonl").open("w", buffering=1)
        self._count = 0

    def _write_line(self, source: Path, **values: Any) -> None:
        blank = dict.fromkeys(("tensor", "preview", "shift", "scale", "source_size", "error"))
        print(json.dumps({"input": str(source), **blank, **values}), file=self._lines)
        self._count += 1

    def add(self, source: Path, batch: Batch, row: int) -> None:
        # The line's number keeps names apart, whatever the inputs are called.
        name = f"{self._count:06}-" + re.sub(r"[^\w.-]", "_", source.name)[-48:]
        tensor, preview = f"tensors/{name}.npy", f"previews/{name}.png"
        np.save(self._folder / tensor, batch.images[row])
        picture = Image.fromarray(self._preset.picture(batch.images[row]))
        picture.save(self._folder / preview, compress_level=1)
        self._write_line(
            source,
            tensor=tensor,
            preview=preview,
            shift=batch.shift[row].tolist(),
            scale=batch.scale[row].tolist(),
            source_size=batch.source_size[row].tolist(),
        )

    def add_failure(self, source: Path, problem: Problem) -> None:
        self._write_line(source, error=problem._asdict())

    def close(self) -> None:
        self._lines.close()
