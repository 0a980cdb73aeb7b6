"""Everything public in the first release is still there. A later release may only add to it."""

import json

import pytest

from tests.release.stored import V1
from tests.release.surface import PARTS

RECORD = json.loads((V1 / "surface.json").read_text())


def holds(key, old, new):
    if not isinstance(old, list) or not isinstance(new, list):
        return old == new
    if key == "positional":  # New arguments may only follow the old ones.
        return new[: len(old)] == old
    if key == "required":  # An old call must not lack anything.
        return set(new) <= set(old)
    if key == "order":  # New items may come between the old ones.
        return [item for item in new if item in old] == old
    return all(item in new for item in old)


def breaks(old, new, path=()):
    """Yield a line for each recorded fact that is no longer true."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            if key in new:
                yield from breaks(old[key], new[key], (*path, key))
            else:
                yield f"{' > '.join((*path, key))} is gone"
    elif not holds(path[-1], old, new):
        yield f"{' > '.join(path)} was {old}, and is now {new}"


@pytest.mark.parametrize("part", RECORD)
def test_nothing_is_removed_or_changed(part, tmp_path):
    broken = [*breaks(RECORD[part], PARTS[part](RECORD, tmp_path), (part,))]
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("key", "old", "allowed", "refused"),
    [
        ("options", {"a": 1}, {"a": 1, "b": 2}, {"b": 1}),
        ("defaults", {"a": 1}, {"b": 2, "a": 1}, {"a": 2}),
        ("labels", ["a", "b"], ["c", "b", "a"], ["a", "c"]),
        ("positional", ["a", "b"], ["a", "b", "c"], ["a", "c", "b"]),
        ("required", ["a"], [], ["a", "b"]),
        ("order", ["a", "b"], ["a", "c", "b"], ["b", "a"]),
    ],
)
def test_the_comparison_allows_only_additions(key, old, allowed, refused):
    assert not [*breaks(old, allowed, (key,))]
    assert [*breaks(old, refused, (key,))]
