"""The decoder for progressive files, which has sub-batches of its own under `cuda_jpeg`'s name."""

from collections.abc import Sequence

from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.cuda_jpeg.progressive import faults, kernels
from triton_letterbox.decode.cuda_jpeg.progressive.indexing import Indexer, Staged
from triton_letterbox.decode.cuda_jpeg.progressive.layout import FIXED_BYTES, Layout
from triton_letterbox.decode.cuda_jpeg.progressive.structs import BATCH
from triton_letterbox.decode.images import DecodeStatus, EncodedImage
from triton_letterbox.decode.interface import (
    Decoder,
    Forecast,
    Resources,
    SubBatch,
    forecast_workspaces,
)
from triton_letterbox.decode.lease import DecodedBatch
from triton_letterbox.gpu.workspace import Workspace

_LONGEST_FILE = (1 << 28) - 1024  # so that a bit's position fits 31 bits


def _supports(image: EncodedImage) -> bool:
    return image.header.progressive is not None and len(image.data) <= _LONGEST_FILE


class ProgressiveJpeg(Decoder):
    """Waits while host threads index the files, and then queues one kernel that decodes them."""

    name = "cuda_jpeg"
    is_blocking = True
    may_decline_damaged = True

    def __init__(self, resources: Resources, is_first: bool) -> None:
        super().__init__(resources, is_first)
        assert resources.gpu
        self._has_cpu = "cpu" in resources.settings.decoders
        (self._kernel,) = resources.gpu.compile(kernels.source(), kernels.THREADS)
        self._indexer = Indexer(resources.gpu, resources.threads)

    def supports(self, image: EncodedImage) -> bool:
        return _supports(image)

    def why_not(self, image: EncodedImage) -> str | None:
        return "size" if image.header.progressive else None

    def plan(self, images: Sequence[EncodedImage]) -> SubBatch:
        fitting = Layout(images, self.max_gpu_bytes)
        return SubBatch(fitting.images, fitting.gpu_bytes, fitting)

    def decode(self, sub_batch: SubBatch, workspace: Workspace | None) -> DecodedBatch:
        assert workspace
        layout: Layout = sub_batch.layout
        staged = Staged(layout, workspace)
        found = self._indexer.index(staged)
        parameter = BATCH.pack(
            frames=staged.gpu_frames,
            scans=staged.gpu_frames + len(layout.frames),
            words=staged.gpu_words,
            planes=staged.gpu_planes,
        )
        workspace.stream.launch(self._kernel, (layout.max_tiles, len(found), 1), parameter)
        staged.download_frames()
        return _DecodedScans(staged, found, self._has_cpu)

    @classmethod
    def forecast(
        cls, settings: Settings, images: Sequence[EncodedImage] | None, batch: int, limit: int
    ) -> tuple[Forecast, Sequence[EncodedImage] | None]:
        if images is None:  # a file that is mostly trailer stages nearly all of its workspace
            return Forecast(limit, limit), None
        layouts = (Layout([image]) for image in images if _supports(image))
        needs = [(each.gpu_bytes - FIXED_BYTES, each.pinned_bytes) for each in layouts]
        others = [image for image in images if not _supports(image)]
        return forecast_workspaces(needs, FIXED_BYTES, batch, limit), others

    def close(self) -> None:
        self._indexer.close()


class _DecodedScans(DecodedBatch):
    """Joins the faults that the walk has found with those that the kernel reports."""

    __slots__ = ("_is_out_of_range", "_walked")

    def __init__(self, staged: Staged, found: list[int], has_cpu: bool) -> None:
        layout = staged.layout
        pictures = {
            image.index: layout.picture(number, staged.gpu_planes)
            for number, image in enumerate(layout.images)
            if not found[number]
        }
        super().__init__(layout.images, pictures, staged.workspace)
        self._is_out_of_range = staged.frames["is_out_of_range"]
        self._walked = [
            faults.declined(fault, image, has_cpu) if fault else None
            for fault, image in zip(found, layout.images, strict=True)
        ]

    def _read_statuses(self) -> Sequence[DecodeStatus]:
        pairs = zip(self._walked, self._is_out_of_range.tolist(), strict=True)
        return [faults.OUT_OF_RANGE if is_out else status for status, is_out in pairs]
