"""The text of the files that `init` writes."""

from collections.abc import Collection, Mapping
from typing import Any

from triton_letterbox.core import colours, preprocessor
from triton_letterbox.core.settings import DetectSettings, Settings, kind_for
from triton_letterbox.modelspec import config
from triton_letterbox.modelspec.pbtxt import quoted, tensor_lines
from triton_letterbox.networks.interface import DetectorSpec, Tensors

MAX_BATCH_SIZE = 32
INSTANCES = 2  # one works while Triton feeds the other; each costs a CUDA context
ONNX_INSTANCES = 3  # of a detect model that runs an ONNX file, each with a copy of the network
USUAL_INPUT = "image_bytes"
_QUEUED_BATCHES = 8

_MODEL_PY = '''\
"""The {name} model. Its settings are in ../config.pbtxt."""

from triton_letterbox.triton.{module} import {model}


class TritonPythonModel({model}):
    pass
'''
_CONFIG = """\
backend: "python"
max_batch_size: {batch}
{batching}

# One encoded file per row. Without allow_ragged_batch, each request would run alone.
input [
  {{ name: "{input}" data_type: TYPE_UINT8 dims: [ -1 ] allow_ragged_batch: true }}
]

# {rule}
output [
{outputs}
]

# KIND_AUTO gives `count` instances on every GPU, or on the CPU where there is no GPU.
instance_group [ {{ count: {instances} {placement} }} ]

{parameters}
"""
_UNBOUNDED_QUEUE = "dynamic_batching { }"
_BOUNDED_QUEUE = """
# Requests that find the queue full get UNAVAILABLE. Keep `count` at 2 or more with this limit, and
# set no max_queue_delay_microseconds, or Triton's batcher leaves instances idle.
dynamic_batching {{ default_queue_policy {{ max_queue_size: {} }} }}"""
_PARAMETER = 'parameters {{ key: "{}" value {{ string_value: {} }} }}'
_ENSEMBLE = """\
platform: "ensemble"
max_batch_size: {batch}

input [
  {{ name: "{input}" data_type: TYPE_UINT8 dims: [ -1 ] }}
]

output [
{outputs}
]

ensemble_scheduling {{
{steps}}}
"""
_ALWAYS_WRITTEN = ("preset", "width", "height", "dtype")
_WRITTEN_FOR_DETECT = ("detector", "detector_format", "confidence", "iou", "max_detections")


def model_py(settings: Settings) -> str:
    """Return the text of model.py. Stored repositories hold its imports, so those must last."""
    if isinstance(settings, DetectSettings):
        return _MODEL_PY.format(name="detect", module="detect", model="DetectModel")
    return _MODEL_PY.format(name="letterbox", module="model", model="LetterboxModel")


def memory_for(instances: int) -> dict[str, int]:
    """Return the `gpu_memory_mb` that leaves each instance as much as it has among INSTANCES."""
    return {"gpu_memory_mb": Settings.gpu_memory_mb // INSTANCES * instances}


def queue_size(max_batch_size: int) -> int:
    """Return how many requests may wait for a model: enough to keep its instances busy."""
    return _QUEUED_BATCHES * max(max_batch_size, MAX_BATCH_SIZE)


def _bounded_queue() -> str:
    return _BOUNDED_QUEUE.format(queue_size(MAX_BATCH_SIZE))


def without_queue_limit(text: str) -> str:
    """Return a text of ours with an unbounded queue, as the first release wrote it."""
    return text.replace(_bounded_queue(), _UNBOUNDED_QUEUE)


def as_earlier_releases_wrote(text: str) -> set[str]:
    """Return a text of ours, and its forms without a limit on the queue or the output `labels`."""
    labels = tensor_lines({"labels": config.LABELS}) + ",\n"
    return {
        t for each in (text, text.replace(labels, "")) for t in (each, without_queue_limit(each))
    }


def placement(settings: Settings) -> str:
    """Return the fields of an `instance_group` that place the model on its `device`."""
    kind = {"auto": "KIND_AUTO", "cpu": "KIND_CPU", "cuda": "KIND_GPU"}[settings.device_kind]
    index = settings.device_index
    return f"kind: {kind}" + ("" if index is None else f" gpus: [ {index} ]")


def ours(settings: Settings, names: Collection[str]) -> Tensors:
    """Return the data type and dims of each output in `names` that these settings allow."""
    known = config.outputs(settings)
    return {name: known[name] for name in names if name in known}


def _outputs_comment(settings: Settings, outputs: Tensors) -> str:
    if not isinstance(settings, DetectSettings):
        name = next(name for name in outputs if config.PICTURES.get(name) == "images")
        return f'The type and dims of "{name}" must agree with dtype, height and width below.'
    if settings.is_raw:
        return "The detector's own outputs, and what maps them back to the source."
    return "The dims of boxes, scores and classes must agree with max_detections below."


def config_text(
    chosen: Mapping[str, Any],
    instances: int = INSTANCES,
    outputs: Tensors | None = None,
    input_name: str = USUAL_INPUT,
) -> str:
    """Return config.pbtxt for the `chosen` settings.

    Apart from a few main ones, other settings are left out, and so follow their defaults. A
    `preprocessor` is written as its values, so the model does not need that file.
    """
    chosen = preprocessor.expanded(chosen)
    settings = kind_for(chosen).parse(chosen)
    colours.warn_of_units(settings)
    outputs = outputs or ours(settings, config.USUAL_OUTPUTS)
    names = [*_ALWAYS_WRITTEN, *(_WRITTEN_FOR_DETECT if "detector" in chosen else ()), *chosen]
    return _CONFIG.format(
        input=input_name,
        rule=_outputs_comment(settings, outputs),
        outputs=tensor_lines(outputs),
        instances=instances,
        batch=MAX_BATCH_SIZE,
        batching=_bounded_queue() if instances > 1 else _UNBOUNDED_QUEUE,
        placement=placement(settings),
        parameters="\n".join(
            _PARAMETER.format(name, quoted(settings.text(name)))
            for name in dict.fromkeys(names)
            if name != "device"
        ),
    )


def _step(model: str, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> str:
    lines = [f"model_name: {quoted(model)}", "model_version: -1"]
    for side, names in ("input", inputs), ("output", outputs):
        lines += [f"{side}_map {{ key: {quoted(k)} value: {quoted(v)} }}" for k, v in names.items()]
    return "  step {\n" + "".join(f"    {line}\n" for line in lines) + "  }\n"


def ensemble_text(first: str, facts: Tensors, detector: DetectorSpec, its_outputs: Tensors) -> str:
    """Return config.pbtxt for an ensemble of the letterbox model `first` and the detector.

    The ensemble returns the detector's outputs `its_outputs` and the first model's `facts`.
    """
    between = "letterboxed_tensor"
    passed_on = {"images": between, **{name: name for name in facts}}
    return _ENSEMBLE.format(
        batch=min(detector.batch or 1, MAX_BATCH_SIZE),
        input=USUAL_INPUT,
        outputs=tensor_lines(its_outputs | facts),
        steps=_step(first, {USUAL_INPUT: USUAL_INPUT}, passed_on)
        + _step(detector.name, {detector.input: between}, {name: name for name in its_outputs}),
    )
