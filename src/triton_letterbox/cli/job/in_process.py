"""The models that `run` works with in its own process: an ONNX file, or the letterbox."""

import functools
import itertools
import math
import time
from collections import deque
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from letterbox_client import Record
from letterbox_client.results import BATCH_OUTPUTS
from triton_letterbox.cli.job import facts
from triton_letterbox.cli.job.model import JobModel, Outcome
from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.selection import selection_of
from triton_letterbox.core.settings import DTYPES, MB, Settings
from triton_letterbox.core.sources import Source
from triton_letterbox.deploy.launch import checked_network, print_report
from triton_letterbox.modelspec import config, repository
from triton_letterbox.networks import preflight
from triton_letterbox.networks.inference import Described
from triton_letterbox.networks.interface import DetectorError
from triton_letterbox.networks.onnx_file import digest_of
from triton_letterbox.networks.second import Second, describe_second
from triton_letterbox.pipeline.detection_pipeline import DetectionPipeline
from triton_letterbox.pipeline.letterbox import Letterbox
from triton_letterbox.postprocess.candidates import to_host

# Several batches are under way, so large files or canvases make smaller ones.
_BATCH_BYTES, _MOST_ROWS = 128 * MB, 32
_PIPE_WAIT_S = 0.2


def _batches(records: Iterable[Record], rows: int) -> Iterator[list[Record]]:
    batch: list[Record] = []
    size, start = 0, time.monotonic()
    for record in records:
        batch.append(record)
        size += len(record.data)
        # A camera's frames must not wait for a full batch. Files are batched alike in every run.
        is_late = not record.stamp and not record.error and time.monotonic() > start + _PIPE_WAIT_S
        if len(batch) == rows or size >= _BATCH_BYTES or is_late:
            yield batch
            batch, size, start = [], 0, time.monotonic()
    if batch:
        yield batch


def _sources(batch: list[Record]) -> list[Any]:
    return [record.error or memoryview(record.data) for record in batch]


def _letterboxed(
    chosen: Mapping[str, Any], rows: int, records: Iterable[Record], wanted: Collection[str]
) -> Generator[list[Outcome], None, None]:
    with Letterbox(**chosen) as letterbox:
        for given in _batches(records, rows):
            batch = letterbox(_sources(given))
            arrays = {name: to_host(getattr(batch, name)) for name in wanted}
            yield [
                Outcome(record, error, None, {name: arrays[name][row] for name in wanted})
                for row, (record, error) in enumerate(zip(given, batch.errors, strict=True))
            ]


def letterbox_model(chosen: Mapping[str, Any]) -> JobModel:
    """Return the model `letterbox` with these settings. Raises ValueError for a bad one."""
    settings = Settings.parse(chosen)
    row_bytes = 3 * settings.width * settings.height * DTYPES[settings.dtype].itemsize
    # Under `stride` a call has one canvas, and an image's tensor must not depend on its neighbours.
    rows = 1 if settings.stride else min(math.ceil(_BATCH_BYTES / 2 / row_bytes), _MOST_ROWS)
    return JobModel(
        repository.LETTERBOX,
        settings,
        hides_pixels=False,
        format=None,
        outputs=BATCH_OUTPUTS,
        names={},
        max_bytes=settings.max_bytes,
        facts={"the model": repository.LETTERBOX, **facts.of_settings(settings)},
        outcomes=functools.partial(_letterboxed, chosen, rows),
    )


def _detected(
    described: Described, second: Second | None, records: Iterable[Record], wanted: Collection[str]
) -> Generator[list[Outcome], None, None]:
    under_way: deque[Record] = deque()

    def sources(rows: int) -> Iterator[list[Source]]:
        for batch in _batches(records, rows):
            under_way.extend(batch)
            yield _sources(batch)

    selection = selection_of(described.settings, described.names)
    try:
        with (
            closing(DetectionPipeline(described, second)) as pipeline,
            closing(pipeline.results(sources(pipeline.rows), selection)) as results,
        ):
            print_report(pipeline.summaries)
            for found, errors, metadata in results:
                yield [
                    Outcome(
                        under_way.popleft(),
                        error,
                        each,
                        {name: getattr(metadata, name)[row] for name in wanted},
                    )
                    for row, each, error in zip(itertools.count(), found, errors)
                ]
    except DetectorError as error:
        raise SetupError(str(error)) from None


def onnx_model(file: Path, chosen: Mapping[str, Any]) -> JobModel:
    """Return the model `detect` with this network, and print what was inferred about it.

    Raises SetupError or ValueError if it would not work.
    """
    described, second = checked_network(file, chosen), None
    settings = described.settings
    outputs = [*config.detect_outputs(settings)]
    known = {
        "the model": "an ONNX file",
        "the weights": digest_of(described.file.paths),
        "the classes' names": facts.of_names(described.names),
        "the second model": "none",
        **facts.of_settings(settings),
    }
    if settings.second_model:
        second = describe_second(settings)
        assert second.described
        preflight.require_runnable(second.described)
        print_report(second.report)
        outputs += config.second_outputs(second)
        known |= facts.of_settings(second.settings, "the second model's ") | {
            "the second model": digest_of(second.described.file.paths),
            "the second model's classes": facts.of_names(second.names),
        }
    return JobModel(
        repository.DETECT,
        settings,
        hides_pixels=False,
        format=settings.detector_format,
        outputs=outputs,
        names=described.names,
        max_bytes=settings.max_bytes,
        facts=known,
        outcomes=functools.partial(_detected, described, second),
    )
