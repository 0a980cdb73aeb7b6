"""Uploading a sub-batch of PNG files, and queueing the kernels that decode it."""

from collections.abc import Sequence

from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.cuda_png import kernels, statuses
from triton_letterbox.decode.cuda_png.layout import BATCH, FILE, Layout, is_too_large
from triton_letterbox.decode.cuda_png.statuses import STATUS
from triton_letterbox.decode.images import DecodeStatus, EncodedImage
from triton_letterbox.decode.interface import (
    MAX_IMAGES,
    Decoder,
    Forecast,
    Resources,
    SubBatch,
    forecast_workspaces,
)
from triton_letterbox.decode.lease import DecodedBatch
from triton_letterbox.gpu.upload import Uploader
from triton_letterbox.gpu.workspace import ALIGNMENT, TABLE_BYTES, Workspace

# Every sub-batch also needs the renderer's table, its structs, and a gap after its upload.
_STRUCT_BYTES = MAX_IMAGES * (FILE.size + STATUS.size)
_FIXED_BYTES = TABLE_BYTES + _STRUCT_BYTES + ALIGNMENT


def _is_supported(image: EncodedImage) -> bool:
    chunks = image.header.png
    return chunks is not None and not chunks.oddity and not is_too_large(image.header)


class CudaPng(Decoder):
    """Decodes into a plane for each colour, or into packed RGB where colours need converting."""

    name = "cuda_png"

    def __init__(self, resources: Resources, is_first: bool) -> None:
        super().__init__(resources, is_first)
        assert resources.gpu
        colour = resources.settings.background
        self._background = -1 if colour is None else int.from_bytes(bytes(colour), "little")
        self._kernels = kernels.Kernels(resources.gpu)
        self._uploader = Uploader(resources.threads)

    def supports(self, image: EncodedImage) -> bool:
        return _is_supported(image)

    def why_not(self, image: EncodedImage) -> str | None:
        return (image.header.png.oddity or "size") if image.header.png else None

    def plan(self, images: Sequence[EncodedImage]) -> SubBatch:
        layouts: list[Layout] = []
        total = _FIXED_BYTES
        for image in images:
            layout = Layout(image.header, self._background >= 0)
            if layouts and total + layout.gpu_bytes > self.max_gpu_bytes:
                break
            layouts.append(layout)
            total += layout.gpu_bytes
        return SubBatch(images[: len(layouts)], total, layouts)

    def decode(self, sub_batch: SubBatch, workspace: Workspace | None) -> DecodedBatch:
        assert workspace
        images, count = sub_batch.images, len(sub_batch.images)
        layouts: list[Layout] = sub_batch.layout
        # One upload holds the `File` structs, zeroed statuses, each image's tables, and the chunks.
        struct_bytes = count * (FILE.size + STATUS.size)
        upload, *addresses = workspace.allocate(
            [struct_bytes + sum(layout.upload_bytes for layout in layouts)]
            + [size for layout in layouts for size in layout.array_bytes]
        )
        tables_at, all_tables = upload + struct_bytes, b"".join(each.tables for each in layouts)
        chunks_at = tables_at + len(all_tables)
        files, all_chunks, pictures = [], [], {}
        for image, layout in zip(images, layouts, strict=True):
            arrays = addresses[: len(layout.array_bytes)]
            del addresses[: len(arrays)]
            files.append(layout.file(tables_at, chunks_at, arrays))
            pictures[image.index] = layout.picture(arrays)
            all_chunks.append(image.data[layout.chunks])
            tables_at, chunks_at = tables_at + len(layout.tables), chunks_at + len(all_chunks[-1])
        head = b"".join((*files, bytes(count * STATUS.size), all_tables))
        self._uploader.send([memoryview(head), *all_chunks], workspace, upload)

        statuses_at = upload + count * FILE.size
        batch = BATCH.pack(files=upload, statuses=statuses_at, background=self._background)
        self._kernels.launch(batch, layouts, workspace.stream)
        workspace.stream.copy(workspace.staging.address, statuses_at, count * STATUS.size)
        return _DecodedPngs(images, pictures, workspace)

    @classmethod
    def forecast(
        cls, settings: Settings, images: Sequence[EncodedImage] | None, batch: int, limit: int
    ) -> tuple[Forecast, Sequence[EncodedImage] | None]:
        if images is None:  # a file of empty chunks stages nearly all of its workspace
            return Forecast(limit, limit), None
        has_background = settings.background is not None
        layouts = (Layout(image.header, has_background) for image in images if _is_supported(image))
        needs = [(layout.gpu_bytes, layout.upload_bytes) for layout in layouts]
        others = [image for image in images if not _is_supported(image)]
        return forecast_workspaces(needs, _FIXED_BYTES, batch, limit), others

    def close(self) -> None:
        self._uploader.close()


class _DecodedPngs(DecodedBatch):
    """Reads the statuses that the kernels have written."""

    __slots__ = ()

    def _read_statuses(self) -> Sequence[DecodeStatus]:
        assert self.workspace
        return statuses.of_each(self.workspace.staging.view, self.images)
