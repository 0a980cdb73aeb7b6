"""Decoding in nvImageCodec's workers, and finding the file that kills one."""

import functools
import itertools
import logging
from collections.abc import Sequence

from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.images import Declined, EncodedImage
from triton_letterbox.decode.interface import (
    MAX_IMAGES,
    SUB_BATCHES_AT_ONCE,
    Decoder,
    Forecast,
    Resources,
    SubBatch,
    Unavailable,
)
from triton_letterbox.decode.lease import DecodedBatch
from triton_letterbox.decode.nvimgcodec import needs
from triton_letterbox.decode.nvimgcodec.needs import Needs
from triton_letterbox.decode.nvimgcodec.pool import DecoderPool
from triton_letterbox.decode.nvimgcodec.remote import MAX_FILE_BYTES, RemoteDecoder
from triton_letterbox.gpu.workspace import Workspace
from triton_letterbox.runtime.slots import DecoderSlots
from triton_letterbox.runtime.workers.quarantine import Quarantine
from triton_letterbox.runtime.workers.worker import WorkerFailure

log = logging.getLogger(__name__)

_NONE_ALIVE = Declined("out_of_memory", "no nvImageCodec decoder is available on this GPU")


def _is_supported(image: EncodedImage) -> bool:
    return image.header.ordinary and len(image.data) <= MAX_FILE_BYTES


def _room_bytes(settings: Settings, limit: int) -> int:
    """Return its part of the GPU budget: what cuda_jpeg leaves, or each would evict the other."""
    names, quarter = settings.decoders, limit // (SUB_BATCHES_AT_ONCE + 1)
    if "cuda_jpeg" not in names:
        return limit
    return quarter if names.index("cuda_jpeg") < names.index("nvimgcodec") else limit - quarter


class NvImageCodec(Decoder):
    """Lends a sub-batch one of the capped decoders, until its lease is closed.

    How many images fit depends on the buffers that this decoder has kept. So `decode` chooses them
    from those that it is offered, and claims the memory from the budget itself.
    """

    name = "nvimgcodec"
    is_blocking = True
    max_images = 2 * MAX_IMAGES  # to choose from
    max_in_flight = 1  # or a single caller would take several of the GPU's slots

    def __init__(self, resources: Resources, is_first: bool) -> None:
        super().__init__(resources, is_first)
        settings, gpu, cap = (
            resources.settings,
            resources.gpu,
            resources.settings.max_decoders_per_gpu,
        )
        assert gpu
        new = functools.partial(RemoteDecoder, gpu, resources.threads, resources.counters)
        self._pool = DecoderPool(new, DecoderSlots(resources.slot_owner_pid, gpu.uuid), cap)
        self.threads, self._seconds = max(cap, 1), settings.decode_timeout_s
        self._budget, self._quarantine = resources.gpu_budget, Quarantine()
        self._room_bytes = _room_bytes(settings, self._budget.limit)
        # Behind another decoder it gets only rare files, so it starts when the first of them comes.
        if is_first and not self._start() and len(settings.decoders) == 1:
            raise Unavailable(f"this GPU has its max_decoders_per_gpu={cap}")

    def _start(self) -> bool:
        """Start a worker, and return whether a slot was free. Raises Unavailable if it fails."""
        if (remote := self._pool.borrow()) is None:
            return False
        try:
            self._claim(remote, remote.needs([]))
        except BaseException as error:
            self._pool.discard(remote)
            if not isinstance(error, SetupError | MemoryError):
                raise
            log.warning("nvimgcodec is left out of the decoders: %s", error)
            raise Unavailable(str(error)) from None
        self._give_back(remote, is_reusable=True)
        return True

    def supports(self, image: EncodedImage) -> bool:
        return _is_supported(image)

    def decode(self, sub_batch: SubBatch, workspace: Workspace | None) -> DecodedBatch:
        images = sub_batch.images
        known = [(each, found) for each in images if (found := self._quarantine.find(each.data))]
        if known:
            return _declined([image for image, _ in known], [Declined(*why) for _, why in known])
        if (remote := self._pool.borrow()) is None:
            return _declined(images, [_NONE_ALIVE] * len(images))
        try:
            chosen, wanted = remote.choose(_candidates(images), self._share())
            sub_batch.tried = len(chosen)
            self._claim(remote, wanted)
        except SetupError as error:  # most likely for lack of memory; the images can go elsewhere
            log.warning("could not start an nvImageCodec decoder: %s", error)
            self._pool.discard(remote)
            return _declined(images, [_NONE_ALIVE] * len(images))
        except BaseException:
            self._pool.give_back(remote)
            raise
        try:
            decoded = remote.decode(chosen, self._seconds)
        except WorkerFailure as failure:
            decoded = self._blame(chosen, failure)
        except BaseException as error:
            self._give_back(remote, is_reusable=False)
            if isinstance(error, MemoryError):
                self._budget.release_idle()
            raise
        decoded.on_close = functools.partial(self._give_back, remote)
        return decoded

    def _blame(self, images: Sequence[EncodedImage], failure: WorkerFailure) -> DecodedBatch:
        """Decline the image that killed a worker, or have the images come again one at a time.

        That finds the culprit with one more restart, where halving would take several.
        """
        first, reason = images[0], Declined(failure.code, str(failure))
        if first.is_suspect or (len(images) == 1 and failure.code == "timeout"):
            self._quarantine.add(first.data, reason.code, reason.message, first.is_suspect)
            return _declined(images, [reason])
        for image in images:
            image.is_suspect = True
        return _declined([], [])

    def _share(self) -> int:
        """Return the bytes of the budget for each of the decoders that are running."""
        budget, room = self._budget, self._room_bytes
        if budget.is_holding:  # or each batch of held pictures would evict a decoder's memory
            room = min(room, budget.limit - budget.max_held)
        return room // len(self._pool.slots)

    def _claim(self, remote: RemoteDecoder, wanted: Needs) -> None:
        """Claim memory for a borrowed decoder, and get its worker ready. On failure it has none."""
        # It claims its whole share, because making the library give memory back takes most of a
        # second.
        claim = max(wanted.total, self._share())
        self._budget.acquire(claim, lambda holder: holder is remote, lambda: remote)
        try:
            remote.prepare(wanted)
        except BaseException as error:
            self._give_up_claim(remote)
            if isinstance(error, MemoryError):
                self._budget.release_idle()
            raise

    def _give_up_claim(self, remote: RemoteDecoder) -> None:
        try:
            remote.release()
        finally:
            self._budget.give_back(remote, is_reusable=False)

    def _give_back(self, remote: RemoteDecoder, is_reusable: bool) -> None:
        try:
            if is_reusable:
                self._budget.give_back(remote)
            else:
                self._give_up_claim(remote)
        finally:
            self._pool.give_back(remote)

    @classmethod
    def forecast(
        cls, settings: Settings, images: Sequence[EncodedImage] | None, batch: int, limit: int
    ) -> tuple[Forecast, Sequence[EncodedImage] | None]:
        supported = [*filter(_is_supported, images or ())]
        is_needed = images is None or supported or settings.decoders[0] == cls.name
        if not (settings.max_decoders_per_gpu and is_needed):
            return Forecast(), images
        # A decoder may fill its room, and go beyond that for a single image.
        cases = itertools.product(supported, (True, False))
        alone = (
            needs.of_call([image], settings.decoder_threads, engines) for image, engines in cases
        )
        size = max([_room_bytes(settings, limit), *(each.total for each in alone)])
        return Forecast(size, has_gpu_worker=True), images

    def workers_alive(self) -> int:
        return sum(remote.worker.alive for remote in list(self._pool.slots))

    def close(self) -> None:
        self._pool.close()


def _candidates(images: Sequence[EncodedImage]) -> Sequence[EncodedImage]:
    """Return the first image, and those of the others that may share a call with it."""
    if images[0].is_suspect:
        return images[:1]
    return needs.first_group([image for image in images if not image.is_suspect])


def _declined(images: Sequence[EncodedImage], reasons: Sequence[Declined]) -> DecodedBatch:
    return DecodedBatch(images, {}, statuses=reasons)
