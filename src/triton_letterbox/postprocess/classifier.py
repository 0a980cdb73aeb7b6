"""The reader for classifiers, whose results are classes without boxes."""

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.postprocess import shapes, values
from triton_letterbox.postprocess.candidates import Candidates, as_float32, to_host
from triton_letterbox.postprocess.reading import Reading
from triton_letterbox.postprocess.shapes import FormatMismatch, Outputs

_SUM_SLACK = 0.002  # for a softmax in FP16
_MANY_CLASSES = 16  # so many logits are never all from 0 to 1


def classify(outputs: Outputs, reading: Reading) -> Candidates:
    """Read a tensor [N, classes] of probabilities or logits. Beside others, it is `logits`."""
    scores = _scores_in(outputs, reading.settings.score_activation)
    images, classes = (scores > reading.confidence[:, None]).nonzero()
    boxes = np.zeros((len(images), 4), np.float32)
    return Candidates(images, classes, boxes, np.maximum(scores[images, classes], 0), classes)


def best(outputs: Outputs, activation: str) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """Return each image's best class and its score, which is NaN if any is. Raises ValueError."""
    with np.errstate(all="ignore"):
        scores = _scores_in(outputs, activation)
    return scores.argmax(axis=1), scores.max(axis=1)


def _scores_in(outputs: Outputs, activation: str) -> NDArray[np.float32]:
    if len(outputs) != 1 and "logits" not in outputs:
        raise FormatMismatch("there must be exactly one tensor, or one named 'logits'")
    name = "logits" if "logits" in outputs else next(iter(outputs))
    tensor = outputs[name]
    if tensor.ndim < 2 or not tensor.shape[1] or any(side != 1 for side in tensor.shape[2:]):
        raise FormatMismatch("the shape does not fit")
    shapes.require_floats(tensor)
    rows = as_float32(to_host(tensor)).reshape(tensor.shape[:2])
    scores = _scores(rows, activation, name == "logits")
    values.require_scores(scores)
    return scores


def _scores(rows: NDArray[np.float32], activation: str, is_logits: bool) -> NDArray[np.float32]:
    if activation == "none":
        return rows
    if activation == "sigmoid":
        return np.asarray(1 / (1 + np.exp(-rows)), np.float32)
    if rows.shape[1] == 1:
        raise FormatMismatch("a single output needs score_activation=none or sigmoid")
    powers = np.exp(rows - rows.max(axis=1, keepdims=True))
    softmax: NDArray[np.float32] = powers / powers.sum(axis=1, keepdims=True)
    if activation == "softmax" or is_logits:
        return softmax
    # Each image is judged alone, so that its result does not depend on its batch.
    are_scores = ((rows >= 0) & (rows <= 1)).all(axis=1)
    if rows.shape[1] < _MANY_CLASSES:
        are_scores &= abs(rows.sum(axis=1) - 1) <= _SUM_SLACK
    return np.where(are_scores[:, None], rows, softmax)
