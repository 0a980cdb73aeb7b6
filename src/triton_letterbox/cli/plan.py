"""Say how much memory serving will need at most, and which server flags."""

import argparse
import logging
import sys
from typing import NamedTuple, cast

import numpy as np

from letterbox_client import read_records
from triton_letterbox.cli import inputs, plan_pictures
from triton_letterbox.cli.options import add_settings, chosen_settings, count
from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.resizing import pixel_bytes
from triton_letterbox.core.settings import MB, DetectSettings, Settings
from triton_letterbox.decode.cpu import decoder as cpu
from triton_letterbox.decode.factory import thread_count
from triton_letterbox.decode.images import EncodedImage
from triton_letterbox.decode.nvimgcodec.remote import MAX_FILE_BYTES
from triton_letterbox.deploy import server
from triton_letterbox.gpu import cuda
from triton_letterbox.modelspec import onnx_detector, templates
from triton_letterbox.networks import footprint
from triton_letterbox.networks.inference import Described, describe
from triton_letterbox.networks.runtime import cpu_spec
from triton_letterbox.networks.second import Second, describe_second
from triton_letterbox.pipeline import context_size, forecast, memory_split
from triton_letterbox.pipeline.plan import plan_letterbox
from triton_letterbox.render.uploads import kept_bytes
from triton_letterbox.runtime.share import Share
from triton_letterbox.triton import workarounds

log = logging.getLogger(__name__)

Sections = dict[str, dict[str, int]]

_GPU, _PINNED = "GPU memory", "Pinned memory"
_HOST, _SHARED = "Host memory for decoding", "Shared memory (--shm-size)"
_CROPS = "The second model's tensor"
_NVIMGCODEC_CODE_BYTES = 160 * MB  # its kernels and engines, beyond a context of ours
_NVIMGCODEC_WORKER_BYTES = 300 * MB
_NUMBA_BYTES = 150 * MB  # in an instance that has compiled the host's part of a GPU decoder
_CPU_WORKER_BYTES = 100 * MB  # the interpreter, the codecs, and freed memory that is kept


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "images",
        metavar="IMAGE",
        nargs="*",
        help="files, folders, shards or URLs with the largest images to expect (default: any)",
    )
    inputs.add_key(parser)
    parser.add_argument("--model", metavar="FILE", help="an ONNX file, to count its memory too")
    parser.add_argument(
        "--instances",
        metavar="N",
        type=count,
        help=f"the count in instance_group, which with --model is {templates.ONNX_INSTANCES} "
        f"unless given (default: {templates.INSTANCES})",
    )
    parser.add_argument(
        "--max-batch-size",
        metavar="N",
        type=count,
        default=templates.MAX_BATCH_SIZE,
        help="as in config.pbtxt (default: %(default)s)",
    )
    add_settings(parser, DetectSettings)


class Case(NamedTuple):
    """What to plan for.

    Attributes:
        network, second: the detector and the second model, if they are ONNX files.
    """

    settings: Settings
    instances: int
    batch: int
    network: Described | None
    second: Second | None

    @property
    def holding(self) -> DetectSettings | None:
        """The settings, if they have each picture held for its tiles or its crops."""
        settings = self.settings
        holds = isinstance(settings, DetectSettings) and settings.holds_pictures
        return cast("DetectSettings", settings) if holds else None

    @property
    def kinds(self) -> frozenset[str]:
        """The kinds of `OutputBuffers` behind the outputs that `init` declares."""
        has_bgr = self.settings.preset == "dali" and not isinstance(self.settings, DetectSettings)
        return frozenset({"images", "bgr"} if has_bgr else {"images"})

    @property
    def crop_bytes(self) -> int:
        return memory_split.crop_bytes(self.second.settings) if self.second else 0

    @property
    def gpu_rows(self) -> int:
        return memory_split.output_rows(self.settings, self.instances, self.batch, self.kinds)

    def output_bytes(self, rows: int) -> int:
        return memory_split.output_bytes(self.settings, rows, self.kinds)

    def working_bytes(self) -> int:
        """Return what an instance has on the GPU for decoding and holding. Raises SetupError."""
        outputs = self.output_bytes(self.gpu_rows) + self.crop_bytes
        share = Share(on_this_gpu=self.instances, output_bytes=outputs)
        return memory_split.working_bytes(self.settings, share)

    def held_limits(self) -> forecast.HeldLimits:
        working = 0 if self.settings.device == "cpu" else self.working_bytes()
        kept = self.output_bytes(self.batch) + self.crop_bytes + kept_bytes(self.settings)
        return forecast.HeldLimits.of(self.settings, self.instances, working, kept)


class Images(NamedTuple):
    """The images to plan for, and their names. If none is `good`, the plan is for any images."""

    good: list[EncodedImage]
    names: list[str]
    longest_file: int
    all_good: bool = True


def _read(options: argparse.Namespace, case: Case) -> Images:
    good: list[EncodedImage] = []
    settings, holding, names, longest, all_good = case.settings, case.holding, [], 0, True
    limits = case.held_limits() if holding else None
    for record in read_records(*options.images, key=options.key, max_bytes=settings.max_bytes):
        if not (error := record.error):
            longest = max(longest, len(record.data))
            plan = plan_letterbox([memoryview(record.data)], settings)
            (error,) = plan.errors
            for image in plan.images:
                # Only its length counts, and a data set would not fit in memory.
                image.data = np.broadcast_to(np.uint8(0), len(image.data)).data
                if holding and limits:
                    image.resize_to = None
                    error = plan_pictures.refusal(image, holding, limits)
                if not error:
                    good.append(image)
                    names.append(str(record))
        if error:
            print(inputs.complaint(record, error), file=sys.stderr)
            all_good = False
    if not good:
        raise ValueError("none of the images can be decoded")
    return Images(good, names, longest, all_good)


def _context_bytes(settings: Settings) -> tuple[int, str]:
    try:
        if not cuda.gpu_count():
            raise SetupError("there is no GPU here")
        return context_size.measure(settings.device_index or 0), "as measured on this GPU"
    except SetupError as error:
        return context_size.ON_AN_H200, f"as on an H200, since {error}"


def _pool_bytes(case: Case) -> int:
    if case.network:  # no tensor leaves an instance that has the network
        return server.pool_bytes(0)
    settings, per_value = case.settings, 4 + ("bgr" in case.kinds)
    return server.pool_bytes(per_value * 3 * settings.width * settings.height * case.batch)


def _for_the_gpu(case: Case, images: Images) -> Sections:
    settings, instances, batch, rows = case.settings, case.instances, case.batch, case.gpu_rows
    outputs, limit = case.output_bytes(rows), case.working_bytes()
    held = forecast.held(images.good, batch, case.held_limits().on_gpu) if case.holding else 0
    decoding = forecast.for_the_gpu(settings, images.good or None, batch, limit)
    if rows < batch:
        log.warning("batches of over %d would go through host memory: raise gpu_memory_mb", rows)
    one, source = _context_bytes(settings)
    one += context_size.GROWTH
    workers = min(instances, settings.max_decoders_per_gpu) * decoding.has_gpu_worker
    files = min(batch * images.longest_file, MAX_FILE_BYTES)
    uses_numba = not {"cuda_jpeg", "cuda_png"}.isdisjoint(settings.decoders)
    return {
        _GPU: {
            "Outputs": instances * outputs,
            _CROPS: instances * case.crop_bytes,
            "Decoding": instances * (kept_bytes(settings) + min(decoding.gpu_bytes, limit - held)),
            "Held pictures": instances * held,
            f"{instances + 1} CUDA contexts, {source}": (instances + 1) * one,
            f"{workers} nvImageCodec workers' contexts": workers * (one + _NVIMGCODEC_CODE_BYTES),
            "Triton's CUDA pool": _pool_bytes(case),
        },
        _PINNED: {
            "Files on their way to the GPU": instances * decoding.pinned_bytes + workers * files,
            "Outputs": instances * outputs * (settings.output_memory == "host"),
        },
        _HOST: {
            f"{workers} nvImageCodec workers": workers * (_NVIMGCODEC_WORKER_BYTES + files),
            f"Numba, in {instances} instances": instances * _NUMBA_BYTES * uses_numba,
        },
    }


def _for_the_host(case: Case, images: Images) -> Sections:
    settings, instances, batch = case.settings, case.instances, case.batch
    each = thread_count(settings.decoder_threads)
    workers = instances * each * ("cpu" in settings.decoders)
    decoding, in_flight = (
        settings.host_memory_mb * MB,
        min(batch, cpu.max_in_flight(settings, each)),
    )
    if case.holding:
        limits = case.held_limits()
        decoding, held = limits.for_the_cpu, forecast.held(images.good, batch, limits.on_host)
        pictures = {
            "Held pictures, when they are not on a GPU": held,
            "Pictures on their way to the GPU": forecast.held(
                images.good, in_flight, limits.on_gpu
            ),
        }
    else:
        picture = pixel_bytes(settings) * settings.width * settings.height
        pictures = {"Resized pictures": in_flight * picture}
    if images.good:
        decoding = min(decoding, forecast.for_the_cpu(settings, images.good, workers))
    outputs, longest = instances * case.output_bytes(batch), images.longest_file
    return {
        _HOST: {
            "Pictures being decoded": decoding * (workers > 0),
            **{name: instances * size for name, size in pictures.items()},
            f"{workers} CPU workers": workers * _CPU_WORKER_BYTES,
            "Outputs, when they are not on a GPU": outputs,
            f"{_CROPS}, when it is not on a GPU": instances * case.crop_bytes,
        },
        _SHARED: {
            f"Batches of files of {longest:,} bytes": instances * (batch * longest + 2 * MB),
            "Outputs that are sent to clients or to the host": outputs * (not case.network),
        },
    }


def _for_the_networks(case: Case) -> Sections:
    instances, second, on_gpu = case.instances, case.second, case.settings.device != "cpu"
    networks = {"The network": (case.network, case.batch)} if case.network else {}
    if second and second.described:
        networks["The second model"] = second.described, memory_split.crop_rows(second.settings)
    parts: dict[str, int] = {}
    for title, (described, batch) in networks.items():
        if on_gpu:
            size = footprint.gpu_bytes(described, batch, is_first=not parts)
        else:
            spec = cpu_spec(described)
            size = footprint.cpu_bytes(described, spec.size_for(min(spec.batch or batch, batch)))
        parts[f"{title}, in {instances} instances (estimated)"] = instances * size
    if not (on_gpu and parts):
        return {_HOST: parts}
    runtime = {f"ONNX Runtime, in {instances} instances": instances * footprint.HOST_BYTES}
    return {_GPU: parts, _HOST: runtime}


def _second(settings: Settings) -> Second | None:
    if not (isinstance(settings, DetectSettings) and settings.second_model):
        return None
    if onnx_detector.file_for(settings.second_model, None):
        return describe_second(settings)
    log.warning("%r is no ONNX file, so it and its tensor are not counted", settings.second_model)
    return None


def _case(options: argparse.Namespace) -> Case:
    """Return what the options ask for, with the settings that `serve` gives an ONNX file."""
    chosen, network, instances = chosen_settings(options), None, templates.INSTANCES
    settings: Settings
    if path := options.model or chosen.get("detector"):
        instances = templates.ONNX_INSTANCES
        network = describe(path, templates.memory_for(instances) | chosen)
        settings = network.settings
    elif chosen.keys() & {"tile_size", "second_model"}:  # for a detector in the repository
        settings = DetectSettings.parse(chosen | {"detector": "any"})
    else:
        settings = Settings.parse(chosen)
    instances = options.instances or instances
    return Case(settings, instances, options.max_batch_size, network, _second(settings))


def main(options: argparse.Namespace) -> int:
    case = _case(options)
    settings, on_gpu = case.settings, case.settings.device != "cpu"
    images = _read(options, case) if options.images else Images([], [], settings.max_bytes)
    sections = _for_the_gpu(case, images) if on_gpu else {}
    for title, parts in _for_the_host(case, images).items():
        sections[title] = parts | sections.get(title, {})
    for title, parts in _for_the_networks(case).items():
        sections[title] |= parts
    kind = f"these {len(images.good):,} images" if images.good else "any images"
    print(
        f"At most, for {case.instances} instances on {'one GPU' if on_gpu else 'the CPU'} and "
        f"batches of {case.batch} from {kind}:"
    )
    for title, parts in sections.items():
        megabytes = {name: -(-size // MB) for name, size in parts.items() if size}
        print(f"\n{title}: {sum(megabytes.values()):,} MB")
        for name, size in megabytes.items():
            print(f"{size:>9,}  {name}")
    if case.holding and images.good:
        lines = [*plan_pictures.lines(images.good, images.names, case.holding, case.held_limits())]
        print("".join(f"\n{line}" for line in lines), end="\n" * bool(lines))
    flags = [workarounds.SAFE_FLAG]
    if on_gpu:
        flags.append(server.pool_flag(settings.device_index or 0, _pool_bytes(case)))
    print("\nServer flags:", *flags)
    return 0 if images.all_good else 1
