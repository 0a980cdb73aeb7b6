"""What the expanding of local and remote inputs has in common."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from braceexpand import UnbalancedBracesError, braceexpand

from letterbox_client.datasets.location import Location

Key = TypeVar("Key")
Listing = TypeVar("Listing")

Found = Location | str  # A string is the suffix of a file that is skipped.


class Listings:
    """Keeps the listings that are made while `is_keeping`, since a large one is slow to repeat."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Any, Any], Any] = {}
        self.is_keeping = True

    def get(self, make: Callable[[Key], Listing], key: Key) -> Listing:
        """Return `make(key)`, or what it gave before."""
        listing: Listing | None = self._kept.get((make, key))
        if listing is None:
            listing = make(key)
            if self.is_keeping:
                self._kept[make, key] = listing
        return listing


def names_in(pattern: str) -> Iterable[str]:
    """Return the names that a brace pattern stands for."""
    try:
        return braceexpand(pattern, escape=False)  # type: ignore[no-any-return]
    except UnbalancedBracesError:
        return [pattern]


def missing(name: str) -> ValueError:
    """Return the error for an input that matches nothing."""
    return ValueError(f"there is no file or folder {name!r}")
