"""The budgets that `gpu_memory_mb` and `host_memory_mb` set."""

from typing import NamedTuple


class Share(NamedTuple):
    """An engine's place among the instances of its model."""

    model: str = ""  # the same for all of them
    on_this_gpu: int = 1
    in_all: int = 1
    output_bytes: int = 0  # that the instance keeps on its GPU


ALONE = Share()
