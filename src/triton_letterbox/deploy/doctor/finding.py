"""What one check has to say."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """A warning is for what works, but slowly or with a risk."""

    level: Literal["ok", "warn", "FAIL"]
    fact: str
    fix: str = ""


def ok(fact: str) -> Finding:
    return Finding("ok", fact)


def warn(fact: str, fix: str) -> Finding:
    return Finding("warn", fact, fix)


def fail(fact: str, fix: str) -> Finding:
    return Finding("FAIL", fact, fix)


def from_error(level: Literal["warn", "FAIL"], error: Exception) -> Finding:
    """Our own errors end in their fix, behind a colon."""
    fact, colon, fix = str(error).rpartition(": ")
    return Finding(level, fact, fix) if colon else Finding(level, fix)
