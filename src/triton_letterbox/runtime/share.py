"""How the instances of a model divide `gpu_memory_mb` and `host_memory_mb`."""

from typing import NamedTuple


class Share(NamedTuple):
    """An engine's place among the instances of its model.

    Attributes:
        model: a name that is the same for all the model's instances, and for no other model's.
        on_this_gpu, in_all: how many instances the model has on this engine's GPU, and in all.
        output_bytes: the GPU memory that this instance keeps for its outputs.
    """

    model: str = ""
    on_this_gpu: int = 1
    in_all: int = 1
    output_bytes: int = 0


ALONE = Share()
