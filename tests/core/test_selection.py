"""The values that a request or a call may choose for itself."""

import re

import numpy as np
import pytest

from triton_letterbox.core.selection import Selection, as_parameters, selection_of
from triton_letterbox.core.settings import DetectSettings

SETTINGS = DetectSettings(detector="any", classes="1")
ANIMALS = {0: "tench, Tinca tinca", 1: "dog", 2: "crane", 3: "crane", 5: "none", 6: "[é]"}
DIGITS = {0: "1", 1: "2", 2: "50", 3: "3"}
PAIRS = {0: "salt", 1: "pepper", 2: "salt, pepper"}


@pytest.mark.parametrize(
    ("names", "classes", "numbers"),
    [
        ({}, "0, 16", {0, 16}),
        ({}, 0, {0}),
        ({}, np.array([3, 900]), {3, 900}),
        ({}, ["7"], {7}),
        (ANIMALS, " dog ", {1}),
        (ANIMALS, "crane", {2, 3}),
        (ANIMALS, "dog,tench,Tinca tinca, 4", {0, 1, 4}),
        (ANIMALS, ["tench, Tinca tinca", 1], {0, 1}),
        (ANIMALS, '["none", "[é]"]', {5, 6}),
        (ANIMALS, "none", None),
        (DIGITS, "50,3,0", {2, 3, 0}),
        (DIGITS, ["1"], {0}),
        (DIGITS, [1], {1}),
        (PAIRS, "pepper, salt", {0, 1}),
        (PAIRS, ["salt, pepper"], {2}),
    ],
)
def test_classes_mean_the_same_in_a_call_a_request_and_a_config(names, classes, numbers):
    given = {"classes": classes}
    stored = DetectSettings(detector="any", **given).text("classes")
    assert selection_of(SETTINGS, names, given).classes == numbers
    assert selection_of(SETTINGS, names, as_parameters(given)).classes == numbers
    assert selection_of(DetectSettings(detector="any", classes=stored), names).classes == numbers


@pytest.mark.parametrize(
    ("names", "classes", "reason"),
    [
        ({}, "dog", "the classes have no names"),
        (ANIMALS, "Dogs", "did you mean 'dog'?"),
        (ANIMALS, "tench", "did you mean 'tench, Tinca tinca'?"),
        (ANIMALS, 7, "has 7, but the classes that have names end at 6"),
        (DIGITS, "1", 'write ["1"] for the name, or [1] for the number'),
        (PAIRS, "salt,pepper", 'write ["salt, pepper"] or ["salt", "pepper"]'),
        *(
            ({}, bad, "classes must be")
            for bad in ("", "1,,2", [], "[]", "[dog]", [-1], [1.5], True, [[1]], [""], "[" * 9999)
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_classes_that_are_wrong_or_ambiguous_are_refused(names, classes, reason):
    with pytest.raises(ValueError, match=re.escape(reason)):
        selection_of(SETTINGS, names, {"classes": classes})


def test_overrides_replace_only_their_own_settings_and_lose_no_digit():
    given = {"confidence": np.float32(0.1), "iou": None, "max_detections": 7}
    expected = Selection(float(np.float32(0.1)), 0.7, 7, frozenset({1}))
    assert selection_of(SETTINGS, {}, given) == expected
    assert selection_of(SETTINGS, {}, as_parameters(given)) == expected
    assert selection_of(SETTINGS, {}, as_parameters({"confidence": 1e-9})).confidence == 1e-9


def test_raw_takes_no_override():
    with pytest.raises(ValueError, match="iou cannot apply: the format raw"):
        selection_of(DetectSettings(detector="any", detector_format="raw"), {}, {"iou": 0.5})
