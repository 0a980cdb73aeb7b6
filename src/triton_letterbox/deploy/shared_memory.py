"""How much of /dev/shm, through which Triton hands over every batch, a repository needs."""

import contextlib
import shutil
from collections.abc import Iterable

from tritonclient.grpc import model_config_pb2

from triton_letterbox.core.settings import MB
from triton_letterbox.modelspec import sizes, stored
from triton_letterbox.triton.regions import FOLDER, SPARE_BYTES

_FILE_BYTES = 3 * MB  # a phone's photograph


def _need(found: stored.StoredModel, gpus: int) -> int:
    """Return the bytes that the instances of one model of ours need for full batches."""
    model, settings = found.config, found.settings()
    need = 0
    for group in model.instance_group or [model_config_pb2.ModelInstanceGroup()]:
        places = stored.gpus_of(group, gpus)
        image = _FILE_BYTES + sizes.bytes_per_image(settings, (o.name for o in model.output))
        if found.calls_a_model and not (places and settings.output_memory != "host"):
            image += sizes.tensor_bytes(settings)  # on its way to the detector
        need += (group.count or 1) * (places or 1) * (model.max_batch_size * image + SPARE_BYTES)
    return need


def shortage(models: Iterable[stored.StoredModel], gpus: int) -> str | None:
    """Return a warning, which ends in its fix, if /dev/shm is too small for full batches.

    `models` are the letterbox and detect models, and `gpus` is the number of GPUs that their server
    sees.
    """
    need = 0
    for model in models:
        with contextlib.suppress(ValueError):  # the model itself reports its wrong settings
            need += _need(model, gpus)
    free, megabytes = shutil.disk_usage(FOLDER).free, -(-need // MB)
    if free >= need:
        return None
    return (
        f"{FOLDER} has {free // MB:,} MB free, and full batches of {_FILE_BYTES // MB} MB files "
        f"need {megabytes:,} MB, so requests may be slow or refused under load: "
        f"give Docker --shm-size={megabytes}m or more, or a pod a memory-backed {FOLDER}"
    )
