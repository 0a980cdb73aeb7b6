"""Class names in a JSON or YAML document."""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import yaml

from triton_letterbox.core.labels.entries import (
    AS_A_LIST,
    NAME_FIELDS,
    Entry,
    by_number,
    is_number,
    table_entries,
    to_word,
)

# These keys hold the classes in a larger document. The first that is present counts.
_SECTIONS = ("id2label", "label2id", "names", "categories", "classes", "classnames", "labels")


class _Node(NamedTuple):
    """A JSON or YAML value: text, a list of nodes, or a tuple of (key, node) pairs."""

    place: str
    value: Any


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


def parse_yaml(text: str) -> _Node:
    """Parse YAML with every scalar as text. Raises ValueError."""
    try:
        root = yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        shown = "".join(text.split("\n")[line : line + 1])[:60]
        raise ValueError(f"line {line + 1}: {shown!r} is not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise ValueError("it has control characters: save it as UTF-8") from None
    return _yaml_node(root, text.split("\n"), {}) if root else _Node("line 1", [])


def parse_json(text: str) -> _Node:
    """Parse JSON with every scalar as text. Raises ValueError."""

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


def _list_entries(items: list[_Node]) -> list[Entry]:
    if not items or not all(isinstance(item.value, tuple) for item in items):
        return [Entry(item.place, None, _text(item)) for item in items]
    rows = []
    for item in items:
        fields = [(to_word(k), v.value) for k, v in item.value if isinstance(v.value, str)]
        if len(cells := dict(fields)) < len(fields):
            raise ValueError(f"{item.place}: a key is given twice: keep one")
        if not cells.keys() & NAME_FIELDS:
            raise ValueError(f"{item.place}: {list(cells)} lacks the key 'name': {AS_A_LIST}")
        rows.append((item.place, cells))
    keys = list(dict.fromkeys(key for _, cells in rows for key in cells))
    return table_entries(keys, [(place, [cells.get(k, "") for k in keys]) for place, cells in rows])


def _map_entries(pairs: Iterable[tuple[str, _Node]], section: str | None) -> list[Entry]:
    forward = [Entry(node.place, key, _text(node)) for key, node in pairs]
    backward = [Entry(place, name, key or "") for place, key, name in forward]
    if section in ("id2label", "label2id"):
        return forward if section == "id2label" else backward
    keys, values = (sum(is_number(entry.id or "") for entry in way) for way in (forward, backward))
    if keys == values == len(forward) and forward != backward and section != "names":
        fix = "put the map under a key 'id2label' or 'label2id'"
        raise ValueError(f"{forward[0].place}: both sides are numbers, so either is the id: {fix}")
    if forward and not keys and not values:
        fix = "put the classes under a key 'names', or give each its number"
        raise ValueError(f"{forward[0].place}: {forward[0].id!r} is no class's number: {fix}")
    return forward if keys >= values else backward


def in_document(root: _Node) -> dict[int, str]:
    """Return the names in a JSON or YAML document, or in the section of it that holds them."""
    node, section, count = root, None, None
    if isinstance(root.value, tuple):
        sections = [(to_word(k), v) for k, v in root.value if not isinstance(v.value, str)]
        if section := next((key for key in _SECTIONS if key in dict(sections)), None):
            node, *others = (value for key, value in sections if key == section)
            if others:
                raise ValueError(f"{others[0].place}: {section!r} is given twice: keep one")
            count = dict(root.value).get("nc")
        elif sections:
            fix = "give each number one name, or put the classes under a key 'names'"
            raise ValueError(f"{sections[0][1].place}: this is a list or a map, and no name: {fix}")
    if isinstance(node.value, str):
        raise ValueError(f"{node.place}: {node.value[:40]!r} is no list or map: {AS_A_LIST}")
    is_list = isinstance(node.value, list)
    entries = _list_entries(node.value) if is_list else _map_entries(node.value, section)
    # A model's own configuration gives the numbers that the model returns.
    names = by_number(entries, may_lack_zero=section in ("id2label", "label2id"))
    if count and is_number(str(count.value)) and float(count.value) != len(entries):
        fix = f"but {len(entries)} classes are named: correct one of the two"
        raise ValueError(f"{count.place}: nc is {count.value}, {fix}")
    return names
