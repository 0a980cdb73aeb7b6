"""The result of one of `doctor`'s checks."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """What a check found, and how to fix it. `warn` is for what works slowly or with a risk."""

    level: Literal["ok", "warn", "FAIL"]
    fact: str
    fix: str = ""


def ok(fact: str) -> Finding:
    """Return the finding for something that is as it should be."""
    return Finding("ok", fact)


def warn(fact: str, fix: str) -> Finding:
    """Return the finding for something that works, but slowly or with a risk."""
    return Finding("warn", fact, fix)


def fail(fact: str, fix: str) -> Finding:
    """Return the finding for something that does not work."""
    return Finding("FAIL", fact, fix)


def from_error(level: Literal["warn", "FAIL"], error: Exception) -> Finding:
    """Return an error as a finding. This package's messages end in their fix, after a colon."""
    fact, colon, fix = str(error).rpartition(": ")
    return Finding(level, fact, fix) if colon else Finding(level, fix)
