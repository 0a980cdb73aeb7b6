"""The classes that a labels file lists, in whichever form, and how they get their numbers."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

_NUMBER = re.compile(r"[+-]?\d{1,10}(?:\.\d*)?(?:[eE]\+\d\d?)?")  # Spreadsheets write 1 as 1.0.
COMMENT_LINE = re.compile(r"\s*#(?:[\s#=*-].*)?")
COMMENT_AT_END = re.compile(r"\s+#\s.*")
# These name a column or a field, without case and punctuation. Again the first counts.
NAME_FIELDS = (
    *("displayname", "name", "classname", "categoryname", "labelname", "names", "classnames"),
    *("label", "class", "category", "labels", "classes", "categories"),
)
ID_FIELD = re.compile(r"(?:class|category|label)?(?:number|num|no|nr)?|.*(?:(?<!val)id|idx|index)")
ID_HEADER = re.compile(r"(?:class|category|label)?(?:id|idx|index)")
AS_A_LIST = 'write the names as a JSON list, such as ["cat", "dog"]'


class Entry(NamedTuple):
    """One class as the file gives it. `place` says where, as in "line 3"."""

    place: str
    id: str | None
    name: str


def is_number(text: str) -> bool:
    """Return whether a cell holds a number, as a person or a spreadsheet writes one."""
    return _NUMBER.fullmatch(text.strip()) is not None


def to_word(text: str) -> str:
    """Return a column's name or a key without case and punctuation."""
    return re.sub(r"[\W_]", "", text).lower()


def by_number(entries: Sequence[Entry], may_lack_zero: bool = False) -> dict[int, str]:
    """Return the names by class number. Entries without an id count from 0."""
    names: dict[int, str] = {}
    places: dict[int, str] = {}
    for position, (place, id, name) in enumerate(entries):
        if id is not None and not (is_number(id) and float(id).is_integer() and float(id) >= 0):
            raise ValueError(f"{place}: {id!r} must be a class's number, from 0 up")
        number = position if id is None else int(float(id))
        name = unicodedata.normalize("NFC", name).strip().replace("\N{NO-BREAK SPACE}", " ")
        if re.search(r"[\0-\x08\n-\x1f]", name):
            fix = "save the file as UTF-8, with each name on one line"
            raise ValueError(f"{place}: {name[:40]!r} has a control character: {fix}")
        if names.setdefault(number, name) != name:
            both = f"{name!r} here, and {names[number]!r} at {places[number]}"
            raise ValueError(f"{place}: class {number} is {both}: keep one")
        places.setdefault(number, place)
    if not any(names.values()):
        raise ValueError("it names no class: put one class's name on each line")
    if 0 not in names and not may_lack_zero:
        first = min(names)
        raise ValueError(
            f"{places[first]}: the ids start at {first} ({names[first]!r}), and a detector may "
            "count the same classes from 0, as YOLO does with COCO's. If it does, list the names "
            "in its order, without ids. If it returns these ids, add a class 0, such as "
            "'background'"
        )
    return {number: name for number, name in sorted(names.items()) if name}


def _id_columns(words: Sequence[str], columns: dict[int, tuple[str, ...]]) -> list[int]:
    """Return which of these columns of numbers may be ids. Others hold counts or colours."""
    if not any(words):
        return [*columns]
    named = [n for n in columns if words[n] and ID_FIELD.fullmatch(words[n])]
    # One without such a name, as pandas writes its index, must count the rows.
    counts = [n for n, cells in columns.items() if cells == (*map(str, range(len(cells))),)]
    return named or counts


def _are_distinct(cells: Sequence[str]) -> bool:
    return all(map(str.isdecimal, cells)) and len({*cells}) == len(cells)


def table_entries(keys: Sequence[str], rows: Sequence[tuple[str, Sequence[str]]]) -> list[Entry]:
    """Return the entries of a table, from its header's `keys` and its rows with their places."""
    words, (place, first) = [to_word(key) for key in keys], rows[0]
    columns = dict(enumerate(zip(*(cells for _, cells in rows), strict=True)))
    numbers = {
        n: cells for n, cells in columns.items() if 2 * sum(map(is_number, cells)) > len(cells)
    }
    texts = [n for n, cells in columns.items() if n not in numbers and any(cells)]
    named = [words.index(word) for word in NAME_FIELDS if word in words]
    candidates = [n for n in named if n in texts][:1] or named[:1] or texts
    if len(candidates) != 1:
        fix = "call the one with the names 'name', in a first row such as 'id,name'"
        raise ValueError(f"{place}: {list(first)} has no one column of names: {fix}")
    (name,) = candidates
    numbers.pop(name, None)
    ids = _id_columns(words, numbers)
    if any(columns[n] != columns[ids[0]] for n in ids):
        fix = "keep only the detector's, and call it 'id' in the first row"
        raise ValueError(f"{place}: {list(first)} has several columns that may be ids: {fix}")
    if not ids and len(numbers) == 1 and (len(texts) == 1 or _are_distinct(*numbers.values())):
        fix = "call it 'id', or delete it"
        raise ValueError(f"{place}: the column {keys[min(numbers)]!r} may hold the ids: {fix}")
    entries = [Entry(at, cells[ids[0]] if ids else None, cells[name]) for at, cells in rows]
    for entry in () if ids else entries:
        is_sum = numbers and entry is entries[-1] and to_word(entry.name) == "total"
        if not entry.name or is_sum or re.match(r"#[^\W\d]", entry.name):
            raise maybe_no_class(entry.place, entry.name)
    return entries


def maybe_no_class(place: str, name: str) -> ValueError:
    """Return the error for a row that would shift the numbers if it were not a class."""
    fix = "delete the row, or add a column 'id'"
    return ValueError(f"{place}: a row with the name {name!r} may or may not be a class: {fix}")
