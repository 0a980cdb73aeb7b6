"""What a scan has seen, in memory that does not grow with the data set."""

from collections import Counter
from typing import Any

_SIDES = (32, 128, 256, 512, 1024, 2048, 4096, 8192)


class _Statistics:
    """The running minimum, mean and maximum of some integers."""

    def __init__(self) -> None:
        self.count = self.least = self.most = self.total = 0

    def add(self, value: int) -> None:
        self.least, self.most = (
            min(self.least, value) if self.count else value,
            max(self.most, value),
        )
        self.count, self.total = self.count + 1, self.total + value

    def facts(self) -> dict[str, int] | None:
        mean = round(self.total / max(self.count, 1))
        return {"min": self.least, "mean": mean, "max": self.most} if self.count else None


class Summary:
    """The totals of a scan. Formats and sizes are those of the good images only.

    The caller counts each bad image in `codes`, by its error code.
    """

    def __init__(self) -> None:
        self.good = 0
        self.codes: Counter[str] = Counter()
        self._formats: Counter[str] = Counter()
        self._long_sides: Counter[int | None] = Counter()
        self._statistics = {name: _Statistics() for name in ("width", "height", "bytes")}

    def add(self, length: int, format: str | None, size_wh: list[int] | None) -> None:
        """Count a good image of `length` bytes. Its format and size are None if unknown."""
        self.good += 1
        self._statistics["bytes"].add(length)
        if format:
            self._formats[format] += 1
        if size_wh:
            self._statistics["width"].add(size_wh[0])
            self._statistics["height"].add(size_wh[1])
            self._long_sides[next((side for side in _SIDES if max(size_wh) <= side), None)] += 1

    def facts(self) -> dict[str, Any]:
        """Return the totals as the `summary` object of `scan --json`."""
        bands = {side: f"up to {side}" for side in _SIDES} | {None: f"over {_SIDES[-1]}"}
        return {
            "records": self.good + self.codes.total(),
            "good": self.good,
            "bad": self.codes.total(),
            "codes": dict(self.codes.most_common()),
            "formats": dict(self._formats.most_common()),
            "long_side": {name: n for side, name in bands.items() if (n := self._long_sides[side])},
            **{name: statistics.facts() for name, statistics in self._statistics.items()},
        }

    def lines(self) -> list[str]:
        """Return the totals as lines for people to read."""
        lines = []
        for name, values in self.facts().items():
            if isinstance(values, dict) and values:
                listed = ", ".join(f"{key}: {value:,}" for key, value in values.items())
                lines.append(f"{name.replace('_', ' ').capitalize():<10} {listed}")
        return lines
