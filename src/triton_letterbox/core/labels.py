"""Reading the file that names a detector's classes: plain lines, a table, JSON or YAML.

docs/detect.md lists the forms, and the rules for files that could mean two things.
"""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

_NUMBER = re.compile(r"[+-]?\d{1,10}(?:\.\d*)?(?:[eE]\+\d\d?)?")  # Spreadsheets write 1 as 1.0.
_COMMENT_LINE = re.compile(r"\s*#(?:[\s#=*-].*)?")
_COMMENT_AT_END = re.compile(r"\s+#\s.*")
_NUMBERED_LINE = re.compile(r"([0-9]+)(?:\s*[:=]\s*(?![0-9])|(\s+))(\S.*)")
_DELIMITERS = "\t;,|"

_JSON_START = re.compile(r"""\s*(?:\{\s*["'\w}]|\[\s*["'{\[]|\[\s*[^\]\s]+,|\[\s*\n\s*\w{2})""")
_YAML_LINE = re.compile(
    r"^(?:---\s*$|names\s*:|\s*- +\S|\s*[0-9]+ *:\s|\w+:[ \t]*\n[ \t]+\S)", re.M
)
_YAML_PAIR = re.compile(r".+:\s+([0-9]+)\s*(?:#.*)?")
_OTHER_SYNTAX = {
    "a TensorFlow label map": r"\s*item\s*:?\s*\{",
    "XML or HTML": r"\s*<(?:[?!]|\w+[^>]*>.*</|\w+\s+\w+=)",
    "an assignment": r"\s*(?:(?:classes|names|labels)\s*=|\w+\s*=\s*[\[({\"'])",
    "a line of a Markdown table": r"\s*\|\s*:?--",
    "a name in quotes": r"""\s*(["']).{2,}\1,?\s*$""",
    "a comment of another language": r"\s*(?://\s|/\*)",
    "part of a JSON document": r"""\s*[\[{]\s*["{]""",
    "a Git LFS pointer": r"version https://git-lfs",
}

# These keys hold the classes in a larger document. The first that is present counts.
_SECTIONS = ("id2label", "label2id", "names", "categories", "classes", "classnames", "labels")
# These name a column or a field, without case and punctuation. Again the first counts.
_NAME_FIELDS = (
    *("displayname", "name", "classname", "categoryname", "labelname", "names", "classnames"),
    *("label", "class", "category", "labels", "classes", "categories"),
)
_ID_FIELD = re.compile(r"(?:class|category|label)?(?:number|num|no|nr)?|.*(?:id|idx|index)")
_ID_HEADER = re.compile(r"(?:class|category|label)?(?:id|idx|index)")
_AS_A_LIST = 'write the names as a JSON list, such as ["cat", "dog"]'


class _Entry(NamedTuple):
    """One class as the file gives it. `place` says where, as in "line 3"."""

    place: str
    id: str | None
    name: str


class _Node(NamedTuple):
    """A JSON or YAML value: text, a list of nodes, or a tuple of (key, node) pairs."""

    place: str
    value: Any


def _is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text.strip()) is not None


def _word(text: str) -> str:
    return re.sub(r"[\W_]", "", text).lower()


def _names(entries: Sequence[_Entry], may_lack_zero: bool = False) -> dict[int, str]:
    """Return the names by class number. Entries without an id count from 0."""
    names: dict[int, str] = {}
    places: dict[int, str] = {}
    for position, (place, id, name) in enumerate(entries):
        if id is not None and not (_is_number(id) and float(id).is_integer() and float(id) >= 0):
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
    named = [n for n in columns if words[n] and _ID_FIELD.fullmatch(words[n])]
    # One without such a name, as pandas writes its index, must count the rows.
    counts = [n for n, cells in columns.items() if {*cells} == {*map(str, range(len(cells)))}]
    return named or counts


def _fields(keys: Sequence[str], rows: Sequence[tuple[str, Sequence[str]]]) -> list[_Entry]:
    """Return the entries of a table, from its header's `keys` and its rows with their places."""
    words, (place, first) = [_word(key) for key in keys], rows[0]
    columns = dict(enumerate(zip(*(cells for _, cells in rows), strict=True)))
    numbers = {
        n: cells for n, cells in columns.items() if 2 * sum(map(_is_number, cells)) > len(cells)
    }
    texts = [n for n, cells in columns.items() if n not in numbers and any(cells)]
    named = [words.index(word) for word in _NAME_FIELDS if word in words]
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
    if not ids and len(numbers) == len(texts) == 1:
        fix = "call it 'id', or delete it"
        raise ValueError(f"{place}: the column {keys[min(numbers)]!r} may hold the ids: {fix}")
    entries = [_Entry(at, cells[ids[0]] if ids else None, cells[name]) for at, cells in rows]
    for entry in () if ids else entries:
        if not entry.name or (numbers and entry is entries[-1] and _word(entry.name) == "total"):
            raise _maybe_no_class(entry.place, entry.name)
    return entries


def _maybe_no_class(place: str, name: str) -> ValueError:
    fix = "delete the row, or add a column 'id'"
    return ValueError(f"{place}: a row with the name {name!r} may or may not be a class: {fix}")


def _json_node(value: Any, place: str) -> _Node:
    if isinstance(value, tuple):
        return _Node(place, tuple((k, _json_node(v, f"key {k!r}")) for k, v in value))
    if isinstance(value, list):
        return _Node(place, [_json_node(v, f"item {n}") for n, v in enumerate(value, start=1)])
    return _Node(place, json.dumps(value) if isinstance(value, bool) else value or "")


def _yaml_node(node: yaml.Node, lines: list[str], seen: dict[int, _Node]) -> _Node:
    """Convert a node, whose scalars are all still text, so that `no` and `007` stay as they are."""
    start, end = node.start_mark.line, node.end_mark.line
    place = f"line {start + 1}"
    if isinstance(node, yaml.ScalarNode):
        if not node.style and any(re.match(r"\s*- ", line) for line in lines[start + 1 : end + 1]):
            raise ValueError(f"{place}: {node.value!r} runs over several lines: indent them alike")
        return _Node(place, node.value)
    if id(node) not in seen:  # Aliases can form a loop, or multiply a small file without end.
        seen[id(node)] = _Node(place, [])
        if isinstance(node, yaml.SequenceNode):
            seen[id(node)] = _Node(place, [_yaml_node(item, lines, seen) for item in node.value])
        else:
            pairs = ((k.value, v) for k, v in node.value if isinstance(k, yaml.ScalarNode))
            seen[id(node)] = _Node(place, tuple((k, _yaml_node(v, lines, seen)) for k, v in pairs))
    return seen[id(node)]


def _parse_yaml(text: str) -> _Node:
    try:
        root = yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        shown = "".join(text.split("\n")[line : line + 1])[:60]
        raise ValueError(f"line {line + 1}: {shown!r} is not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise ValueError("it has control characters: save it as UTF-8") from None
    return _yaml_node(root, text.split("\n"), {}) if root else _Node("line 1", [])


def _parse_json(text: str) -> _Node:
    def pairs(found: list[tuple[str, Any]]) -> tuple[tuple[str, Any], ...]:
        # COCO's annotations can take hundreds of megabytes, and none of them is needed.
        keys = [key for key, _ in found]
        return () if "image_id" in keys or "file_name" in keys else tuple(found)

    try:
        document = json.loads(
            text, object_pairs_hook=pairs, parse_int=str, parse_float=str, parse_constant=str
        )
    except json.JSONDecodeError as error:
        shown = text[error.pos : error.pos + 30].partition("\n")[0]
        raise ValueError(f"line {error.lineno}: {shown!r} is not valid JSON: {error.msg}") from None
    return _json_node(document, "line 1")


def _text(node: _Node) -> str:
    if not isinstance(node.value, str):
        raise ValueError(f"{node.place}: a name is expected, and not a list or a map: quote it")
    return node.value


def _list_entries(items: list[_Node]) -> list[_Entry]:
    if not items or not all(isinstance(item.value, tuple) for item in items):
        return [_Entry(item.place, None, _text(item)) for item in items]
    rows = []
    for item in items:
        fields = [(_word(k), v.value) for k, v in item.value if isinstance(v.value, str)]
        if len(cells := dict(fields)) < len(fields):
            raise ValueError(f"{item.place}: a key is given twice: keep one")
        if not cells.keys() & _NAME_FIELDS:
            raise ValueError(f"{item.place}: {list(cells)} lacks the key 'name': {_AS_A_LIST}")
        rows.append((item.place, cells))
    keys = list(dict.fromkeys(key for _, cells in rows for key in cells))
    return _fields(keys, [(place, [cells.get(k, "") for k in keys]) for place, cells in rows])


def _map_entries(pairs: Iterable[tuple[str, _Node]], section: str | None) -> list[_Entry]:
    forward = [_Entry(node.place, key, _text(node)) for key, node in pairs]
    backward = [_Entry(place, name, key or "") for place, key, name in forward]
    if section in ("id2label", "label2id"):
        return forward if section == "id2label" else backward
    keys, values = (sum(_is_number(entry.id or "") for entry in way) for way in (forward, backward))
    if keys == values == len(forward) and forward != backward and section != "names":
        fix = "put the map under a key 'id2label' or 'label2id'"
        raise ValueError(f"{forward[0].place}: both sides are numbers, so either is the id: {fix}")
    if forward and not keys and not values:
        fix = "put the classes under a key 'names', or give each its number"
        raise ValueError(f"{forward[0].place}: {forward[0].id!r} is no class's number: {fix}")
    return forward if keys >= values else backward


def _in_document(root: _Node) -> dict[int, str]:
    """Return the names in a JSON or YAML document, or in the section of it that holds them."""
    node, section, count = root, None, None
    if isinstance(root.value, tuple):
        sections = [(_word(k), v) for k, v in root.value if not isinstance(v.value, str)]
        if section := next((key for key in _SECTIONS if key in dict(sections)), None):
            node, *others = (value for key, value in sections if key == section)
            if others:
                raise ValueError(f"{others[0].place}: {section!r} is given twice: keep one")
            count = dict(root.value).get("nc")
        elif sections:
            fix = "give each number one name, or put the classes under a key 'names'"
            raise ValueError(f"{sections[0][1].place}: this is a list or a map, and no name: {fix}")
    if isinstance(node.value, str):
        raise ValueError(f"{node.place}: {node.value[:40]!r} is no list or map: {_AS_A_LIST}")
    is_list = isinstance(node.value, list)
    entries = _list_entries(node.value) if is_list else _map_entries(node.value, section)
    # A model's own configuration gives the numbers that the model returns.
    names = _names(entries, may_lack_zero=section in ("id2label", "label2id"))
    if count and _is_number(str(count.value)) and float(count.value) != len(entries):
        fix = f"but {len(entries)} classes are named: correct one of the two"
        raise ValueError(f"{count.place}: nc is {count.value}, {fix}")
    return names


def _rows(text: str, delimiter: str) -> list[tuple[str, list[str]]]:
    """Return a table's rows with their places, without comments and empty rows at the end."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = [(f"line {reader.line_num}", [cell.strip() for cell in row]) for row in reader]
    rows = [(at, row) for at, row in rows if not (row and re.match(r"#[\s#=*-]", row[0]))]
    while rows and not any(rows[-1][1]):
        rows.pop()
    return rows


def _is_header(cells: Sequence[str]) -> bool:
    words = [_word(cell) for cell in cells if cell]
    is_known = any(word in _NAME_FIELDS or _ID_HEADER.fullmatch(word) for word in words)
    return is_known and not any(map(_is_number, cells))


def _holds_ids(column: Sequence[str]) -> bool:
    """Return whether a column counts from 0 or 1. One cell may be a header, or a mistake."""
    counts = "0" in column or ("1" in column and "2" in column)
    return counts and sum(map(_is_number, column)) >= len(column) - 1


def _in_table(text: str, delimiter: str, is_named_so: bool) -> list[_Entry] | None:
    """Return the entries of a table of two or more columns, or None if `text` is not one.

    Unless its file `is_named_so`, a table needs a header or ids, since names can hold commas.
    """
    rows = _rows(text, delimiter)
    wide = [n for n, (_, cells) in enumerate(rows) if sum(map(bool, cells)) > 1]
    if not wide or (len(rows) == 1 and not any(map(_is_number, rows[0][1]))):
        return None
    (_, first), *rest = rows[wide[0] :]
    body = [cells for _, cells in rest if any(cells)]
    columns = zip(first, *(cells + [""] * len(first) for cells in body), strict=False)
    has_ids = any(map(_holds_ids, columns))
    has_header = bool(body) and (_is_header(first) or (has_ids and not any(map(_is_number, first))))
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
    entries = _fields(first if has_header else [""] * len(first), even)
    if entries[0].id is None and (gap := next((at for at, row in rows if not any(row)), None)):
        raise _maybe_no_class(gap, "")
    return entries


def _without_comments(lines: list[_Entry]) -> list[_Entry]:
    """Return the lines that are classes. A lone `#` is one, unless it touches a comment."""
    texts = ["", *(line.name for line in lines), ""]
    kept = []
    for before, line, after in zip(texts, lines, texts[2:], strict=False):
        is_beside = any(_COMMENT_LINE.fullmatch(text) and text != "#" for text in (before, after))
        if _COMMENT_LINE.fullmatch(line.name) and (line.name != "#" or is_beside):
            continue
        if is_beside and not line.name:
            fix = "delete it, or write a name such as N/A if it holds a class's place"
            raise ValueError(f"{line.place}: a blank line stands beside a comment: {fix}")
        if re.match(r"#[^\W\d]", line.name):
            fix = f"put a space after the # of a comment, or {_AS_A_LIST}"
            raise ValueError(f"{line.place}: {line.name!r} may be a comment or a name: {fix}")
        kept.append(line._replace(name=_COMMENT_AT_END.sub("", line.name)))
    return kept


def _numbered(lines: list[_Entry]) -> list[_Entry] | None:
    """Return the entries of lines such as "0 person", or None if the numbers are part of names."""
    filled = [line for line in lines if line.name and not line.name.startswith("#")]
    matches = [_NUMBERED_LINE.fullmatch(_COMMENT_AT_END.sub("", line.name)) for line in filled]
    entries = [_Entry(line.place, m[1], m[3]) for line, m in zip(filled, matches, strict=True) if m]
    if not entries or len(entries) < len(filled):
        return None
    if not any(match and match[2] for match in matches):
        return entries
    # "0 deg" and "90 deg", or "1 star", "2 stars" and "3 stars", are names.
    numbers, names = [int(e.id or 0) for e in entries], {entry.name for entry in entries}
    counts = numbers[:2] == [0, 1][: len(numbers)] and numbers == sorted(set(numbers))
    are_distinct = len(names) == len(entries) or 2 * len(names) > len(entries) + 1
    return entries if counts and are_distinct else None


def _in_lines(text: str, is_table: bool) -> list[_Entry]:
    """Return the entries of a file with one class on each line, which may be a table's column."""
    if is_table:
        # A spreadsheet adds delimiters for cells that were once in use.
        text = re.sub(r"(?m)(?<=[^,;\n])[,;]+$", "", text)
        reader = csv.reader(io.StringIO(text), delimiter="\x1f")
        lines = [_Entry(f"line {reader.line_num}", None, "".join(row).strip()) for row in reader]
        lines = [line for line in lines if not re.fullmatch(r"sep=.?", line.name)]
    else:
        lines = [_Entry(f"line {n}", None, x.strip()) for n, x in enumerate(text.split("\n"), 1)]
    if numbered := _numbered(lines):
        return numbered
    lines = _without_comments(lines)
    for place, _, name in lines:
        for kind, pattern in _OTHER_SYNTAX.items():
            if re.match(pattern, name):
                raise ValueError(
                    f"{place}: {name[:40]!r} is {kind}: put one bare name on each line"
                )
    if len(lines) == 1 and re.search(r"[,;\t]\S|[,;\t].*[,;\t]", lines[0].name):
        fix = f"put one name on each line, or {_AS_A_LIST}"
        raise ValueError(f"{lines[0].place}: {lines[0].name[:40]!r} may be several names: {fix}")
    return _without_header(lines, is_table)


def _without_header(lines: list[_Entry], is_table: bool) -> list[_Entry]:
    """Return the lines of a single column below its header, if it has one."""
    # Outside a table, "name" and "label" are likelier to be classes than a header.
    headers = _NAME_FIELDS if is_table else ("classname", "classnames", "categoryname", "labelname")
    at = next((n for n, line in enumerate(lines[:4]) if _word(line.name) in headers), None)
    if at == 0:
        if gap := next((line for line in lines if not line.name), None):
            raise _maybe_no_class(gap.place, "")
        return lines[1:]
    if at and is_table and not lines[at - 1].name:
        fix = f"delete what is above a header, or {_AS_A_LIST}"
        raise ValueError(f"{lines[at].place}: {lines[at].name!r} may be a header or a name: {fix}")
    if len(lines) > 1 and _ID_HEADER.fullmatch(_word(lines[0].name)) and _is_number(lines[1].name):
        raise ValueError(f"{lines[0].place}: the column {lines[0].name!r} has no names: add them")
    return lines


def _in_text(text: str, suffix: str) -> dict[int, str]:
    filled = [line for line in text.split("\n") if line.strip() and line.lstrip()[0] != "#"]
    body = "\n".join(filled)
    if body.startswith("```"):
        raise ValueError("its first line is a Markdown fence: delete the lines with ```")
    if _JSON_START.match(body) or (suffix == ".json" and re.search(r"[\[{]", body)):
        try:
            root = _parse_json(text)
        except ValueError:
            if suffix == ".json":
                raise
            root = _parse_yaml(text)  # This also reads a Python list or dict that was printed.
        return _in_document(root)
    is_table = suffix in (".csv", ".tsv")
    values = {pair and pair[1] for pair in map(_YAML_PAIR.fullmatch, filled)}
    is_map = None not in values and values & {"0", "1"}  # "limit: 30" is a name.
    is_named_yaml = suffix in (".yaml", ".yml") and re.search(r":\s|^\s*\[", body, re.M)
    if is_map or is_named_yaml or _YAML_LINE.search(body):
        return _in_document(_parse_yaml(text))
    for delimiter in sorted(_DELIMITERS, key=lambda d: -sum(d in line for line in filled)):
        if (entries := _in_table(text, delimiter, is_table)) is not None:
            return _names(entries)
    return _names(_in_lines(text.rstrip(), is_table))


def read_labels(path: Path) -> dict[int, str]:
    """Return the names of a detector's classes by number. A class without a name is left out.

    Raises ValueError, with the place and the fix, for a file that is malformed or ambiguous.
    """
    try:
        return _in_text(path.read_text("utf-8-sig"), path.suffix.lower())
    except UnicodeDecodeError:
        raise ValueError(f"{str(path)!r} must be saved as UTF-8") from None
    except (ValueError, csv.Error, RecursionError) as error:
        raise ValueError(f"{str(path)!r} cannot be read as labels: {error}") from None
