"""Uploading a sub-batch of JPEG files, and queueing the kernels that decode it."""

import re
from collections.abc import Sequence

import numpy as np

from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.cuda_jpeg import kernels, statuses
from triton_letterbox.decode.cuda_jpeg.layout import BATCH, FIXED_BYTES, Layout
from triton_letterbox.decode.images import DecodeStatus, EncodedImage
from triton_letterbox.decode.interface import (
    SUB_BATCHES_AT_ONCE,
    Decoder,
    Forecast,
    Resources,
    SubBatch,
    forecast_workspaces,
)
from triton_letterbox.decode.lease import DecodedBatch
from triton_letterbox.gpu.upload import Uploader
from triton_letterbox.gpu.workspace import Workspace
from triton_letterbox.runtime.gpu_budget import rounded

MAX_FILE_BYTES = 64 << 20  # in a sub-batch, unless it is a single image

_END_MARKER = re.compile(rb"\xff\xd9").search
_SHORT_TRAILER_BYTES = 64  # these cost less to upload than to look for


class CudaJpeg(Decoder):
    """Decodes into the planes that the JPEG stores. The renderer converts their colours."""

    name = "cuda_jpeg"
    may_decline_damaged = True

    def __init__(self, resources: Resources, is_first: bool) -> None:
        super().__init__(resources, is_first)
        assert resources.gpu
        self._has_cpu = "cpu" in resources.settings.decoders
        self._kernels = kernels.Kernels(resources.gpu)
        self._uploader = Uploader(resources.threads)
        try:
            from triton_letterbox.decode.cuda_jpeg.trailers import needed_length
        except ImportError:  # the uploader has warned of it
            self._needed_length = None
        else:
            self._needed_length = needed_length

    def supports(self, image: EncodedImage) -> bool:
        return image.header.scan is not None

    def why_not(self, image: EncodedImage) -> str | None:
        header = image.header
        if header.format != "JPEG" or header.progressive:
            return None
        return "colours" if header.channels not in (1, 3) else "coding"

    def plan(self, images: Sequence[EncodedImage]) -> SubBatch:
        parts = map(self._without_trailer, images)
        fitting = Layout(images, parts, self.max_gpu_bytes, MAX_FILE_BYTES)
        return SubBatch(fitting.images, fitting.gpu_bytes, fitting)

    def _without_trailer(self, image: EncodedImage) -> memoryview:
        """Return the file up to some marker after its scan header, or else all of it."""
        data, header = image.data, image.header
        if data[-1] == 0xD9 and data[-2] == 0xFF and not header.next_picture:
            return data
        assert header.scan
        scan, picture = header.scan[1], header.next_picture
        if picture >= scan and data[picture : picture + 2] == b"\xff\xd8":
            data = data[: picture + 2]
        if _END_MARKER(data, len(data) - _SHORT_TRAILER_BYTES) or not self._needed_length:
            return data
        return data[: self._needed_length(np.frombuffer(data, np.uint8), scan)]

    def decode(self, sub_batch: SubBatch, workspace: Workspace | None) -> DecodedBatch:
        assert workspace
        layout: Layout = sub_batch.layout
        # One upload holds the `File` structs, zeroed statuses, standard tables and files.
        tables = kernels.standard_tables()
        head = b"".join((layout.files, bytes(len(layout.images) * statuses.STATUS.size), tables))
        upload_bytes = len(head) + layout.file_bytes
        upload, images, spans, stretches, words, interval_ends, blocks, planes = workspace.allocate(
            (upload_bytes, *layout.array_bytes)
        )
        statuses_address = upload + len(layout.files)
        parameter = BATCH.pack(
            files=upload,
            statuses=statuses_address,
            bytes=upload + len(head),
            standard_tables=upload + len(head) - len(tables),
            images=images,
            spans=spans,
            stretches=stretches,
            words=words,
            interval_ends=interval_ends,
            blocks=blocks,
            planes=planes,
        )
        self._uploader.send([memoryview(head), *layout.parts], workspace, upload)
        decoded = _DecodedJpegs(
            layout, workspace, self._kernels, parameter, statuses_address, self._has_cpu
        )
        decoded.pictures = layout.pictures(planes)  # the GPU is at work by now
        return decoded

    @classmethod
    def forecast(
        cls, settings: Settings, images: Sequence[EncodedImage] | None, batch: int, limit: int
    ) -> tuple[Forecast, Sequence[EncodedImage] | None]:
        if images is None:
            pinned = SUB_BATCHES_AT_ONCE * rounded(max(MAX_FILE_BYTES, settings.max_bytes))
            return Forecast(limit, min(pinned, limit)), None
        # A trailer counts in full, since the headers do not show how much of it will be cut off.
        layouts = (Layout([image], [image.data]) for image in images if image.header.scan)
        needs = [(each.gpu_bytes - FIXED_BYTES, each.file_bytes) for each in layouts]
        others = [image for image in images if not image.header.scan]
        return forecast_workspaces(needs, FIXED_BYTES, batch, limit, MAX_FILE_BYTES), others

    def close(self) -> None:
        self._uploader.close()


class _DecodedJpegs(DecodedBatch):
    """Queues the kernels on an uploaded sub-batch, and reads the statuses that they write."""

    __slots__ = (
        "_all_good",
        "_has_cpu",
        "_has_recovered",
        "_kernels",
        "_layout",
        "_parameter",
        "_statuses_address",
    )

    def __init__(
        self,
        layout: Layout,
        workspace: Workspace,
        compiled: kernels.Kernels,
        parameter: bytes,
        statuses_address: int,
        has_cpu: bool,
    ) -> None:
        super().__init__(layout.images, {}, workspace)
        self._layout, self._kernels, self._parameter = layout, compiled, parameter
        self._statuses_address, self._has_cpu = statuses_address, has_cpu
        self._has_recovered = False
        self._queue(kernels.DECODE, workspace)
        self._all_good = statuses.all_good(layout.block_counts)

    def _queue(self, names: tuple[str, ...], workspace: Workspace) -> None:
        self._kernels.launch(names, self._parameter, self._layout, workspace.stream)
        size = len(self.images) * statuses.STATUS.size
        workspace.stream.copy(workspace.staging.address, self._statuses_address, size)

    def _read_statuses(self) -> Sequence[DecodeStatus] | None:
        workspace, count = self.workspace, len(self.images)
        assert workspace
        words = workspace.staging.view[: count * statuses.STATUS.size].cast("I").tolist()
        if words == self._all_good:
            return [None] * count
        if statuses.any_unsettled(words) and not self._has_recovered:
            self._has_recovered = True
            self._queue(kernels.RECOVER, workspace)
            return None
        return statuses.of_each(words, self.images, self._layout.block_counts, self._has_cpu)
