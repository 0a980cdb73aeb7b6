"""Reading a request's parameters."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import NamedTuple

from triton_letterbox.core.selection import MARK_AND_SELECT, PER_REQUEST, Selection
from triton_letterbox.core.settings import ON_ERROR

_KEPT_TEXTS, _LONGEST_KEPT = 256, 4096


class Parameters(NamedTuple):
    """What a request's parameters, or else the model's settings, ask for.

    Attributes:
        marks_errors: a bad image is only marked in `status`, and does not fail the request.
        selection: which detections to return, or None to follow the settings.
    """

    marks_errors: bool
    selection: Selection | None


class ParameterReader:
    """Parses the JSON text that Triton makes of a request's parameters, once for each text.

    Parameters of other names are ignored, since Triton may add forwarded headers, and an ensemble
    gives every step those of the others.
    """

    def __init__(
        self, on_error: str, select: Callable[[Mapping[str, object]], Selection | None]
    ) -> None:
        """`select` is given those of PER_REQUEST that a request has, and may raise ValueError."""
        self._on_error, self._select = on_error, select
        self._cached = functools.lru_cache(_KEPT_TEXTS)(self._parse)

    def __call__(self, text: str) -> Parameters:
        """Raises ValueError for a bad parameter."""
        return self._cached(text) if len(text) <= _LONGEST_KEPT else self._parse(text)

    def _parse(self, text: str) -> Parameters:
        given = json.loads(text or "{}")
        on_error = given.get("on_error", self._on_error)
        if on_error not in (*ON_ERROR, MARK_AND_SELECT):
            raise ValueError(f"on_error must be one of {', '.join(ON_ERROR)}, not {on_error!r}")
        overrides = {name: given[name] for name in PER_REQUEST if name in given}
        return Parameters(on_error != "fail", self._select(overrides) if overrides else None)
