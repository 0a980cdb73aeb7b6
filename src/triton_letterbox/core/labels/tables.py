"""Class names in a table of delimited columns, such as CSV."""

import csv
import io
import re
from collections.abc import Sequence

from triton_letterbox.core.labels.entries import (
    ID_HEADER,
    NAME_FIELDS,
    Entry,
    is_number,
    maybe_no_class,
    table_entries,
    to_word,
)


def _rows(text: str, delimiter: str) -> list[tuple[str, list[str]]]:
    """Return a table's rows with their places, without comments and empty rows at the end."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = [(f"line {reader.line_num}", [cell.strip() for cell in row]) for row in reader]
    rows = [(at, row) for at, row in rows if not (row and re.match(r"#[\s#=*-]", row[0]))]
    while rows and not any(rows[-1][1]):
        rows.pop()
    return rows


def _is_header(cells: Sequence[str]) -> bool:
    words = [to_word(cell) for cell in cells if cell]
    is_known = any(word in NAME_FIELDS or ID_HEADER.fullmatch(word) for word in words)
    return is_known and not any(map(is_number, cells))


def _holds_ids(column: Sequence[str]) -> bool:
    """Return whether a column counts from 0 or 1. One cell may be a header, or a mistake."""
    counts = "0" in column or ("1" in column and "2" in column)
    return counts and sum(map(is_number, column)) >= len(column) - 1


def in_table(text: str, delimiter: str, is_named_so: bool) -> list[Entry] | None:
    """Return the entries of a table of two or more columns, or None if `text` is not one.

    Unless its file `is_named_so`, a table needs a header or ids, since names can hold commas.
    """
    rows = _rows(text, delimiter)
    if len(rows) > 1 and rows[0][1][:1] == [""] and len(rows[0][1]) == 2 and rows[0][1][1]:
        rows[0] = rows[0][0], ["index", "name"]  # pandas leaves the header of its index empty
    wide = [n for n, (_, cells) in enumerate(rows) if sum(map(bool, cells)) > 1]
    if not wide or (len(rows) == 1 and not any(map(is_number, rows[0][1]))):
        return None
    (_, first), *rest = rows[wide[0] :]
    body = [cells for _, cells in rest if any(cells)]
    columns = zip(first, *(cells + [""] * len(first) for cells in body), strict=False)
    has_ids = any(map(_holds_ids, columns))
    has_header = bool(body) and (_is_header(first) or (has_ids and not any(map(is_number, first))))
    is_even = all(len(cells) > 1 for cells in body)
    if not (has_ids or (has_header and (is_even or is_named_so)) or (is_named_so and is_even)):
        return None
    # Rows above a header are a title. Without one, they must be classes like the rest.
    rows = rest if has_header else rows
    kept = [(at, cells) for at, cells in rows if any(cells) and cells != (first * has_header)]
    for place, cells in kept:
        if any(cells[len(first) :]):
            fix = f"put a name that holds {delimiter!r} in double quotes"
            raise ValueError(f"{place}: {cells} has more than {len(first)} columns: {fix}")
    even = [(place, (cells + [""] * len(first))[: len(first)]) for place, cells in kept]
    if not even:
        return []
    entries = table_entries(first if has_header else [""] * len(first), even)
    if entries[0].id is None and (gap := next((at for at, row in rows if not any(row)), None)):
        raise maybe_no_class(gap, "")
    return entries
