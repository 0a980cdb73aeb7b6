"""Taking the encoded files out of a batch of Ray Data, and putting the results in their place."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from ray.data.block import BlockAccessor

from triton_letterbox.core.errors import ImageError
from triton_letterbox.ray.columns import ERROR, PLACE, error_column


def as_table(columns: Any) -> Any:
    """Return a batch of any of Ray's formats as an Arrow table, by Ray's own rules."""
    return BlockAccessor.for_block(BlockAccessor.batch_to_block(columns)).to_arrow()


def _views(chunk: Any) -> Iterator[memoryview | None]:
    """Yield the cells of a binary array, which would be copied if they were taken as scalars."""
    _, offsets, data = chunk.buffers()
    kind = np.int64 if chunk.type == pa.large_binary() else np.int32
    starts = np.frombuffer(offsets, kind, chunk.offset + len(chunk) + 1)[chunk.offset :].tolist()
    whole = memoryview(data or b"").cast("B")
    for row, is_valid in enumerate(chunk.is_valid().to_pylist()):
        yield whole[starts[row] : starts[row + 1]] if is_valid else None


def _cells(column: Any) -> list[Any]:
    """Return a column's values, with None for each null. Arrow's bytes are not copied."""
    if not isinstance(column, pa.ChunkedArray):
        nulls = pd.isna(column)
        return [None if nulls.ndim == 1 and nulls[n] else cell for n, cell in enumerate(column)]
    if column.type not in (pa.binary(), pa.large_binary()):
        return list(column.to_pylist())
    return [view for chunk in column.chunks if len(chunk) for view in _views(chunk)]


def _is_an_error(cell: object) -> bool:
    return isinstance(cell, dict) and cell.keys() == set(ERROR.names)


class Rows:
    """One batch in any of Ray's formats, whose `column` holds encoded files.

    Raises ValueError if it lacks that column or has one of the names of the `results`, and
    TypeError if the column holds anything but bytes and nulls.

    Attributes:
        files: each row's bytes. A row that has none, or that came with an error, is empty.
    """

    def __init__(self, batch: Any, column: str, results: Collection[str]) -> None:
        names = batch.column_names if isinstance(batch, pa.Table) else list(batch)
        if column not in names:
            raise ValueError(
                f"there is no column {column!r} among {names}: give the name of the one that holds "
                "the encoded files as column="
            )
        cells = _cells(batch[column])
        earlier = _cells(batch["error"]) if "error" in names else [None] * len(cells)
        clashes = [name for name in names if name in results and name != column]
        if not all(cell is None or _is_an_error(cell) for cell in earlier):
            clashes.append("error")
        if clashes:
            raise ValueError(
                f"the results would replace the data set's own {' and '.join(map(repr, clashes))}: "
                "call rename_columns or drop_columns first"
            )
        self._errors = [ImageError(**cell) if cell else None for cell in earlier]
        self.files: list[Any] = []
        for row, cell in enumerate(cells):
            if cell is None:
                null = ImageError("empty", f"the column {column!r} is null")
                self._errors[row] = self._errors[row] or null
            elif not isinstance(cell, bytes | memoryview):
                raise TypeError(
                    f"the column {column!r} must hold the bytes of encoded files, not "
                    f"{type(cell).__name__}: read them with read_records or read_binary_files"
                )
            self.files.append(b"" if self._errors[row] else cell)
        self._kept = _kept(batch, [name for name in names if name not in (column, "error")])

    def with_results(self, results: Mapping[str, Any], errors: Sequence[ImageError | None]) -> Any:
        """Return a table of the batch's other columns, the `results` and the column `error`."""
        first_errors = (own or error for own, error in zip(self._errors, errors, strict=True))
        return pa.table({**self._kept, **results, "error": error_column(first_errors)})


def _kept(batch: Any, names: list[str]) -> dict[str, Any]:
    """Return some columns of a batch as Arrow's."""
    if not isinstance(batch, pa.Table) and names:
        is_frame = isinstance(batch, pd.DataFrame)
        has_records = PLACE.keys() <= {*names} and "error" in batch
        batch = as_table(batch[names] if is_frame else {name: batch[name] for name in names})
        # NumPy has no nulls, so these would be floats in one batch and have no type in another.
        for name, kind in PLACE.items() if has_records else ():
            typed = pa.array(batch[name].to_pylist(), from_pandas=True).cast(kind)
            batch = batch.set_column(batch.column_names.index(name), name, typed)
    return {name: batch[name] for name in names}
