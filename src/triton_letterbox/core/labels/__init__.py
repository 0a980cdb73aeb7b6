"""Reading the file that names a detector's classes: plain lines, a table, JSON or YAML.

docs/detect.md lists the forms, and the rules for files that could mean two things.
"""

import csv
import re
from pathlib import Path

from triton_letterbox.core.labels.documents import in_document, parse_json, parse_yaml
from triton_letterbox.core.labels.entries import by_number
from triton_letterbox.core.labels.lines import in_lines
from triton_letterbox.core.labels.tables import in_table

_DELIMITERS = "\t;,|"

_JSON_START = re.compile(r"""\s*(?:\{\s*["'\w}]|\[\s*["'{\[]|\[\s*[^\]\s]+,|\[\s*\n\s*\w{2})""")
_YAML_LINE = re.compile(
    r"^(?:---\s*$|names\s*:|\s*- +\S|\s*[0-9]+ *:\s|\w+:[ \t]*\n[ \t]+\S)", re.M
)
_YAML_PAIR = re.compile(r"(.+):\s+([0-9]+)\s*(?:#.*)?")


def _in_text(text: str, suffix: str) -> dict[int, str]:
    filled = [line for line in text.split("\n") if line.strip() and line.lstrip()[0] != "#"]
    body = "\n".join(filled)
    if body.startswith("```"):
        raise ValueError("its first line is a Markdown fence: delete the lines with ```")
    if _JSON_START.match(body) or (suffix == ".json" and re.search(r"[\[{]", body)):
        try:
            root = parse_json(text)
        except ValueError:
            if suffix == ".json":
                raise
            root = parse_yaml(text)  # This also reads a Python list or dict that was printed.
        return in_document(root)
    is_table = suffix in (".csv", ".tsv")
    # "limit: 30" is a name, and so are "Grade: 0" and "Grade: 1".
    pairs = {pair[1]: pair[2] for pair in map(_YAML_PAIR.fullmatch, filled) if pair}
    is_map = len(pairs) == len(filled) and {*pairs.values()} & {"0", "1"}
    is_named_yaml = suffix in (".yaml", ".yml") and re.search(r":\s|^\s*\[", body, re.M)
    if is_map or is_named_yaml or _YAML_LINE.search(body):
        return in_document(parse_yaml(text))
    for delimiter in sorted(_DELIMITERS, key=lambda d: -sum(d in line for line in filled)):
        if (entries := in_table(text, delimiter, is_table)) is not None:
            return by_number(entries)
    return by_number(in_lines(text.rstrip(), is_table))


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
