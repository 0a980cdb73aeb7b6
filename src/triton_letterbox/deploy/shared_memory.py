"""How much of /dev/shm, through which Triton hands over every batch, a repository needs."""

import contextlib
import shutil
from collections.abc import Iterable

from tritonclient.grpc import model_config_pb2

from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.settings import MB, DetectSettings, Settings
from triton_letterbox.modelspec import pbtxt, sizes, stored
from triton_letterbox.modelspec.flags import ServerFlags
from triton_letterbox.modelspec.second import stored_second
from triton_letterbox.pipeline.memory_split import crop_bytes
from triton_letterbox.triton.regions import FOLDER, SPARE_BYTES

_FILE_BYTES = 3 * MB  # a phone's photograph


def _crop_bytes(found: stored.StoredModel, settings: Settings, flags: ServerFlags) -> int:
    """Return the bytes of one call to a second model that is another model, or else 0."""
    if not (isinstance(settings, DetectSettings) and settings.second_model) or found.own_second:
        return 0
    return crop_bytes(stored_second(settings, found.version_folder, flags).settings)


def _need(found: stored.StoredModel, gpus: int, flags: ServerFlags) -> int:
    """Return the bytes that the instances of one model of ours need for full batches."""
    model, settings = found.config, found.settings()
    need, outputs, crops = 0, pbtxt.tensors(model.output), _crop_bytes(found, settings, flags)
    for group in model.instance_group or [model_config_pb2.ModelInstanceGroup()]:
        places = stored.gpus_of(group, gpus)
        image = _FILE_BYTES + sizes.bytes_per_image(settings, outputs, outputs)
        is_on_host = not (places and settings.output_memory != "host")
        if found.calls_a_model and is_on_host:
            image += sizes.tensor_bytes(settings)  # on its way to the detector
        batch = model.max_batch_size * image + crops * is_on_host
        need += (group.count or 1) * (places or 1) * (batch + SPARE_BYTES)
    return need


def shortage(
    models: Iterable[stored.StoredModel], gpus: int, flags: ServerFlags | None = None
) -> str | None:
    """Return a warning, which ends in its fix, if /dev/shm is too small for full batches.

    `models` are the letterbox and detect models, and `gpus` is the number of GPUs that their server
    sees.
    """
    need = 0
    for model in models:
        with contextlib.suppress(ValueError, SetupError):  # the model itself reports those
            need += _need(model, gpus, flags or ServerFlags())
    free, megabytes = shutil.disk_usage(FOLDER).free, -(-need // MB)
    if free >= need:
        return None
    return (
        f"{FOLDER} has {free // MB:,} MB free, and full batches of {_FILE_BYTES // MB} MB files "
        f"need {megabytes:,} MB, so requests may be slow or refused under load: "
        f"give Docker --shm-size={megabytes}m or more, or a pod a memory-backed {FOLDER}"
    )
