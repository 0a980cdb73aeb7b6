"""The interface between the scheduler and every decoder."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.images import EncodedImage
from triton_letterbox.decode.lease import DecodedBatch
from triton_letterbox.gpu.cuda import Gpu
from triton_letterbox.gpu.workspace import TABLE_BYTES, Workspace, aligned
from triton_letterbox.runtime.counters import Counters
from triton_letterbox.runtime.gpu_budget import GpuBudget, rounded, rounded_down
from triton_letterbox.runtime.host_budget import HostBudget

MAX_IMAGES = 64  # in a sub-batch on a GPU, which one launch can then render
SUB_BATCHES_AT_ONCE = 3  # of a GPU decoder, so that one uploads while the others run
# The most for a sub-batch of several images. It holds 11 JPEG photographs of 12 megapixels, or 14
# PNG ones of 1080p, which are enough to fill a GPU.
MAX_WORKSPACE_BYTES = 288 << 20


def _workspace_limit(budget_bytes: int) -> int:
    """Return the bytes of a workspace such that a decoder leaves a quarter of the budget free."""
    return min(rounded_down(budget_bytes // (SUB_BATCHES_AT_ONCE + 1)), MAX_WORKSPACE_BYTES)


class Resources(NamedTuple):
    """What an engine gives each of its decoders.

    Attributes:
        gpu: None if the engine runs on the CPU.
        threads: `decoder_threads`, cut to what this machine can use.
        slot_owner_pid: engines that name the same process share `max_decoders_per_gpu`.
    """

    settings: Settings
    gpu: Gpu | None
    threads: int
    gpu_budget: GpuBudget
    host_budget: HostBudget
    counters: Counters
    slot_owner_pid: int


class Unavailable(SetupError):
    """A decoder cannot run here, and the engine should start without it."""


@dataclass(slots=True)
class SubBatch:
    """Images that a decoder will decode together.

    Attributes:
        gpu_bytes: the size of the workspace that they need, or 0 if they need none.
        layout: whatever the decoder worked out in `plan` and wants back in `decode`.
        tried: a decoder whose `decode` picks the first image and only some others sets this to
            their number, so that the scheduler knows what a MemoryError was for.
        may_wait_long: it may wait a long time for host memory, and must not keep the threads of
            the other sub-batches meanwhile.
    """

    images: Sequence[EncodedImage]
    gpu_bytes: int = 0
    layout: Any = None
    tried: int | None = None
    may_wait_long: bool = False


class Forecast(NamedTuple):
    """The most memory that decoding can take in one instance, for the command `plan`.

    Attributes:
        gpu_bytes: of the GPU budget.
        pinned_bytes: of pinned host memory.
        has_gpu_worker: whether a worker process with a CUDA context of its own may start.
        workspaces: if it is not 0, both figures are for each of so many workspaces.
    """

    gpu_bytes: int = 0
    pinned_bytes: int = 0
    has_gpu_worker: bool = False
    workspaces: int = 0


def forecast_workspaces(
    needs: Sequence[tuple[int, int]],
    fixed: int,
    batch: int,
    limit: int,
    max_staged: int = sys.maxsize,
) -> Forecast:
    """Return a GPU decoder's memory for a batch that repeats the largest of some images.

    Args:
        needs: each image's bytes in a workspace, and in its staging buffer.
        fixed: what a sub-batch needs of both besides.
        limit: the GPU budget in bytes.
        max_staged: the decoder's limit on the staged bytes of a sub-batch of several images.
    """
    if not (needs := [each for each in needs if fixed + each[0] <= limit]):
        return Forecast()
    full = _workspace_limit(limit)
    need, staged = map(max, zip(*needs, strict=True))
    staged += fixed // MAX_IMAGES  # for its structs, which are staged too
    fitting = max(min((full - fixed) // need, max_staged // staged, MAX_IMAGES), 1)
    if batch <= fitting:
        return Forecast(
            rounded(fixed + batch * need), rounded(fixed + batch * staged), workspaces=1
        )
    workspaces = min(-(-batch // fitting), SUB_BATCHES_AT_ONCE)
    claims = {min(rounded(max(fixed + each, full)), limit) for each, _ in needs}
    if len(claims) == 1:  # otherwise a smaller sub-batch may fit beside the large ones
        workspaces = min(workspaces, limit // max(claims))
    share = max(each / size for size, each in needs)  # of a workspace, that is also staged
    staged = min(batch * staged, max(min(max_staged, int(share * full)), staged))
    return Forecast(max(claims), rounded(fixed + staged), workspaces=workspaces)


class Decoder(ABC):
    """Turns encoded images into pictures, and does nothing else.

    A decoder must define `name`, `supports` and `decode`, and if it runs on a GPU also `gpu_bytes`.
    The other defaults suit one that queues kernels. Its methods are called from several threads,
    each with the GPU selected if the decoder uses it.

    Attributes:
        name: its name in the setting `decoders` and in the metrics.
        uses_gpu: whether its pictures are in GPU memory.
        is_blocking: whether `decode` waits for the pixels, and so must never run in the caller's
            thread.
        may_decline_damaged: whether a file that it declines may be damaged in a way that only a
            strict decoder would notice.
        max_images: the most images in a sub-batch.
        max_gpu_bytes: the largest workspace for a sub-batch of more than one image.
        max_in_flight: the most sub-batches of one batch that are started and not yet finished.
        threads: the size of the pool in which the scheduler runs `decode`.
    """

    name: ClassVar[str]
    uses_gpu: ClassVar[bool] = True
    is_blocking: ClassVar[bool] = False
    may_decline_damaged: ClassVar[bool] = False
    max_images = MAX_IMAGES
    max_in_flight = threads = SUB_BATCHES_AT_ONCE

    def __init__(self, resources: Resources, is_first: bool) -> None:
        """`is_first` says that no running decoder comes before it. Raises Unavailable."""
        self.max_gpu_bytes = _workspace_limit(resources.gpu_budget.limit)

    @abstractmethod
    def supports(self, image: EncodedImage) -> bool:
        """Return whether it reads this kind of file, judging by the header."""

    def why_not(self, image: EncodedImage) -> str | None:
        """Return a word for the metrics, if an image that it does not support is of its format."""
        return None

    def gpu_bytes(self, image: EncodedImage) -> int:
        """Return the bytes that an image needs in a workspace, or 0 to do without one."""
        return 0

    def plan(self, images: Sequence[EncodedImage]) -> SubBatch:
        """Take as many of the first `images` as fit in a workspace, and at least one."""
        total = count = 0
        for image in images:
            need = aligned(self.gpu_bytes(image))
            if count and TABLE_BYTES + total + need > self.max_gpu_bytes:
                break
            total, count = total + need, count + 1
        return SubBatch(images[:count], total and TABLE_BYTES + total)

    @abstractmethod
    def decode(self, sub_batch: SubBatch, workspace: Workspace | None) -> DecodedBatch:
        """Queue the decoding of a sub-batch on the workspace's stream, and return the lease.

        There is a workspace if the sub-batch asked for one. Images that the lease leaves out come
        again in a later sub-batch. After a MemoryError they all do, in smaller ones.
        """

    @classmethod
    def forecast(
        cls, settings: Settings, images: Sequence[EncodedImage] | None, batch: int, limit: int
    ) -> tuple[Forecast, Sequence[EncodedImage] | None]:
        """Return its memory for any `batch` of these images, and those it may leave to others.

        None stands for any images. `limit` is the GPU budget in bytes.
        """
        return Forecast(limit if cls.uses_gpu else 0), images

    def workers_alive(self) -> int | None:
        """Count its running worker processes. None means that it never has any."""
        return None

    def after_fork(self) -> None:  # noqa: B027
        """Forget the threads and workers of the parent process."""

    def close(self) -> None:  # noqa: B027
        """Stop its workers, even busy ones, and free what it holds. It may be called twice."""
