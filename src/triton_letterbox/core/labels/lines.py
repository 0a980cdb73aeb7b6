"""Class names that stand one on each line."""

import csv
import io
import re

from triton_letterbox.core.labels.entries import (
    AS_A_LIST,
    COMMENT_AT_END,
    COMMENT_LINE,
    ID_HEADER,
    NAME_FIELDS,
    Entry,
    is_number,
    maybe_no_class,
    to_word,
)

_NUMBERED_LINE = re.compile(r"([0-9]+)(?:\s*[:=]\s*(?![0-9])|((?:[.)]| +-)?\s+))(\S.*)")
_OTHER_SYNTAX = {
    "a TensorFlow label map": r"\s*item\s*:?\s*\{",
    "XML or HTML": r"\s*<(?:[?!]|\w+[^>]*>.*</|\w+\s+\w+=)",
    "an assignment": r"\s*(?:(?:classes|names|labels)\s*=|\w+\s*=\s*[\[({\"'])",
    "a heading": r"(?i)(?:(?:classes|labels|categories):|\[(?:classes|labels|names)\])$",
    "a line of a Markdown table": r"\s*\|\s*:?--",
    "a name in quotes": r"""\s*(["']).{2,}\1,?\s*$""",
    "a comment of another language": r"\s*(?://\s|/\*)",
    "part of a JSON document": r"""\s*[\[{]\s*["{]""",
    "a Git LFS pointer": r"version https://git-lfs",
}


def _without_comments(lines: list[Entry]) -> list[Entry]:
    """Return the lines that are classes. A lone `#` is one, unless it touches a comment."""
    texts = ["", *(line.name for line in lines), ""]
    kept = []
    for before, line, after in zip(texts, lines, texts[2:], strict=False):
        is_beside = any(COMMENT_LINE.fullmatch(text) and text != "#" for text in (before, after))
        if COMMENT_LINE.fullmatch(line.name) and (line.name != "#" or is_beside):
            continue
        if is_beside and not line.name:
            fix = "delete it, or write a name such as N/A if it holds a class's place"
            raise ValueError(f"{line.place}: a blank line stands beside a comment: {fix}")
        if re.match(r"#(?:[^\W\d]|\d{4}\s|!.)", line.name):
            fix = f"put a space after the # of a comment, or {AS_A_LIST}"
            raise ValueError(f"{line.place}: {line.name!r} may be a comment or a name: {fix}")
        kept.append(line)
    bare = [line._replace(name=COMMENT_AT_END.sub("", line.name)) for line in kept]
    # What tells "Screw # 4" from "Screw # 6" is no comment.
    return bare if len({x.name for x in bare}) == len({x.name for x in kept}) else kept


def _numbered(lines: list[Entry]) -> list[Entry] | None:
    """Return the entries of lines such as "0 person", or None if the numbers are part of names."""
    filled = [line for line in lines if line.name and not line.name.startswith("#")]
    first, _, second = (filled[0].name if filled else "").partition(" ")
    if ID_HEADER.fullmatch(to_word(first)) and to_word(second) in NAME_FIELDS:
        del filled[0]
    matches = [_NUMBERED_LINE.fullmatch(COMMENT_AT_END.sub("", line.name)) for line in filled]
    entries = [Entry(line.place, m[1], m[3]) for line, m in zip(filled, matches, strict=True) if m]
    if not entries or len(entries) < len(filled):
        return None
    if not any(match and match[2] for match in matches):
        return entries
    # "0 deg" and "90 deg", or "1 star", "2 stars" and "3 stars", are names.
    numbers, names = {int(e.id or 0) for e in entries}, {entry.name for entry in entries}
    are_distinct = len(names) == len(entries) or 2 * len(names) > len(entries) + 1
    if not (are_distinct and 0 in numbers and len(numbers) == len(entries)):
        return None
    if 1 in numbers or len(entries) == 1:
        return entries
    if any(re.search(r"\d", name) for name in names):  # ranges, such as "0 to 9" and "10 to 19"
        return None
    fix = f"put a colon after each id, or {AS_A_LIST}"
    raise ValueError(f"{filled[0].place}: the numbers may be ids or parts of the names: {fix}")


def in_lines(text: str, is_table: bool) -> list[Entry]:
    """Return the entries of a file with one class on each line, which may be a table's column."""
    if is_table:
        # A spreadsheet adds delimiters for cells that were once in use.
        text = re.sub(r"(?m)(?<=[^,;\n])[,;]+$", "", text)
        reader = csv.reader(io.StringIO(text), delimiter="\x1f")
        lines = [Entry(f"line {reader.line_num}", None, "".join(row).strip()) for row in reader]
        lines = [line for line in lines if not re.fullmatch(r"sep=.?", line.name)]
    else:
        lines = [Entry(f"line {n}", None, x.strip()) for n, x in enumerate(text.split("\n"), 1)]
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
        fix = f"put one name on each line, or {AS_A_LIST}"
        raise ValueError(f"{lines[0].place}: {lines[0].name[:40]!r} may be several names: {fix}")
    return _without_header(lines, is_table)


def _without_header(lines: list[Entry], is_table: bool) -> list[Entry]:
    """Return the lines of a single column below its header, if it has one."""
    # Outside a table, "name" and "label" are likelier to be classes than a header.
    headers = NAME_FIELDS if is_table else ("classname", "classnames", "categoryname", "labelname")
    at = next((n for n, line in enumerate(lines[:4]) if to_word(line.name) in headers), None)
    if at == 0:
        if gap := next((line for line in lines if not line.name), None):
            raise maybe_no_class(gap.place, "")
        return lines[1:]
    if at and is_table and not lines[at - 1].name:
        fix = f"delete what is above a header, or {AS_A_LIST}"
        raise ValueError(f"{lines[at].place}: {lines[at].name!r} may be a header or a name: {fix}")
    if len(lines) > 1 and ID_HEADER.fullmatch(to_word(lines[0].name)) and is_number(lines[1].name):
        raise ValueError(f"{lines[0].place}: the column {lines[0].name!r} has no names: add them")
    return lines
