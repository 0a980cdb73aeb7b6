"""Dividing a data set among the jobs of an array."""

from typing import NamedTuple


class Part(NamedTuple):
    """Part `number` of `count`, from 0."""

    number: int
    count: int  # type: ignore[assignment]  # It hides the method of a tuple.

    def __str__(self) -> str:
        return f"{self.number}/{self.count}"

    def among(self, files: int) -> tuple["Part", "Part"]:
        """Return which of so many files this part reads, and which of each one's records."""
        if files >= self.count:
            return self, WHOLE
        turn, file = divmod(self.number, files)
        return Part(file, files), Part(turn, len(range(file, self.count, files)))


WHOLE = Part(0, 1)
