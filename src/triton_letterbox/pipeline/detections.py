"""From a detector's results to what was found in each image of a batch."""

from collections.abc import Iterable, Sequence

from triton_letterbox import postprocess
from triton_letterbox.core.metadata import BatchMetadata
from triton_letterbox.core.results import Found
from triton_letterbox.core.selection import Names, Selection
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.networks.interface import DetectorError
from triton_letterbox.pipeline.detector_calls import DetectorResult


def read_results(
    results: Iterable[DetectorResult],
    metadata: BatchMetadata,
    settings: DetectSettings,
    selections: Sequence[Selection],
    names: Names,
) -> list[Found]:
    """Return what each row's selection keeps, in source pixels.

    A row that the detector has not seen has nothing. CuPy's outputs are read on its current stream,
    and several threads may call this at once. Raises DetectorError if the outputs are not of the
    `detector_format`.
    """
    seen: dict[int, Found] = {}
    for rows, canvas, unmasked, outputs in results:
        sources = postprocess.Sources(
            metadata.shift[rows], metadata.scale[rows], metadata.source_size[rows]
        )
        wanted = [selections[row] for row in rows]
        try:
            found = postprocess.read(outputs, canvas, sources, settings, wanted, names, unmasked)
        except ValueError as error:
            raise DetectorError(f"the detector {settings.detector!r}: {error}") from None
        seen.update(zip(rows, found, strict=True))
    like = next(iter(seen.values()), None)
    return [
        seen[row] if row in seen else postprocess.nothing_found(settings, size, like)
        for row, size in enumerate(metadata.source_size)
    ]
