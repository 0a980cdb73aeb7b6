"""Finding out, before a server starts or a repository is written, that an ONNX file will work."""

import logging
from collections.abc import Iterable

import numpy as np

from triton_letterbox import postprocess
from triton_letterbox.core.selection import PER_REQUEST, selection_of
from triton_letterbox.networks import onnx_file, trial_run
from triton_letterbox.networks.inference import Described
from triton_letterbox.networks.role import SECOND
from triton_letterbox.networks.second import require_rows
from triton_letterbox.networks.session import CUDA

log = logging.getLogger(__name__)

_OF_NMS = ("iou", "agnostic_nms")


def _warn_of_unused(described: Described, settings: Iterable[str], reason: str) -> None:
    if given := [name for name in settings if name in described.chosen]:
        log.warning("%s cannot apply: %s", " and ".join(dict.fromkeys(given)), reason)


def require_runnable(described: Described) -> None:
    """Load the file on the CPU and try it. Raises SetupError or ValueError, with the fix."""
    file, settings, spec = described.file, described.settings, described.spec
    names = described.names
    selection = selection_of(settings, names)
    postprocess.require_settings(settings)
    if settings.is_raw and spec.role is not SECOND:
        unused = *PER_REQUEST, *_OF_NMS, "labels"
        _warn_of_unused(described, unused, "the format raw returns the model's own outputs")
    # A graph may promise any batch and have a size of 1 built in. A large batch would take long.
    counts = [1, 2][: spec.batch] if not spec.sizes else [1] * (spec.sizes == (1,))
    try:
        trials = trial_run.outputs(file, settings, counts, spec.role)
    except trial_run.NotOnTheCpu:
        providers = onnx_file.require("onnxruntime").get_available_providers()
        if settings.device == "cpu" or CUDA not in providers:
            raise
        return
    if not trials:
        return
    if spec.role is SECOND:
        for count, arrays in zip(counts, trials, strict=True):
            require_rows(spec, {name: array.shape for name, array in arrays.items()}, count)
    outputs = trials[0]
    outputs |= {name: outputs[name][None] for name in spec.unbatched}
    canvas = settings.width, settings.height
    sources = postprocess.Sources(
        np.zeros((1, 2), np.float32), np.ones((1, 2), np.float32), np.array([canvas], np.int32)
    )
    # With an `iou` of its own, the result tells whether there is any NMS here.
    selection = selection._replace(iou=float(settings.iou < 0.5))
    try:
        (found,) = postprocess.read(outputs, canvas, sources, settings, [selection], names)
    except ValueError as error:
        raise ValueError(
            f"{str(file.path)!r} does not fit its {spec.role.option('detector_format')}: {error}"
        ) from None
    if found.ignored_iou:
        _warn_of_unused(described, _OF_NMS, "this model's results are final, and get no NMS here")
