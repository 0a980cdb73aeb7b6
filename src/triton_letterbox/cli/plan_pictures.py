"""What `plan` says of the given images when each one is held for its tiles or its crops."""

from collections.abc import Iterator, Sequence

from triton_letterbox.cli.inputs import counted
from triton_letterbox.core import tiles
from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.settings import MB, DetectSettings
from triton_letterbox.decode.cpu.decoder import need_of
from triton_letterbox.decode.images import EncodedImage
from triton_letterbox.pipeline.forecast import HeldLimits, held_size

_MOST_NAMED = 5


def _tile_count(image: EncodedImage, settings: DetectSettings) -> int:
    assert settings.tile_size
    return tiles.count(image.header.upright_size, settings.tile_size, settings.tile_overlap)


def _host_option(image: EncodedImage, settings: DetectSettings, limits: HeldLimits) -> str:
    """Return the option under which the host can decode an image, and hold it if it must."""
    size = held_size(image)
    held = size * limits.instances * (size > limits.on_gpu)
    return f"--host-memory-mb {-(-2 * max(held, need_of(image, settings)) // MB)}"


def refusal(image: EncodedImage, settings: DetectSettings, limits: HeldLimits) -> ImageError | None:
    """Return the error that the server would give an image, with the option that avoids it."""
    size, source_wh = held_size(image), image.header.upright_size
    if settings.tile_size and (
        error := tiles.too_many(
            source_wh, settings.tile_size, settings.tile_overlap, settings.max_tiles
        )
    ):
        fix = f"give --max-tiles {_tile_count(image, settings)}, or a larger --tile-size"
        return ImageError(error.code, f"{error.message}: {fix}")
    if size > max(limits.on_gpu, limits.on_host):
        fact = f"holding its picture takes {size / MB:,.1f} MB"
    elif not limits.on_gpu and (need := need_of(image, settings)) > limits.for_the_cpu:
        fact = f"decoding it takes {need / MB:,.1f} MB"
    else:
        return None
    options = [_host_option(image, settings, limits)]
    options += [f"--gpu-memory-mb {limits.gpu_memory_mb_for(size)}"] * bool(limits.on_gpu)
    return ImageError("out_of_memory", f"{fact}: give {' or '.join(options)}")


def _listed(title: str, names: Sequence[str]) -> Iterator[str]:
    yield f"{counted(len(names), 'image')} {title}:"
    yield from (f"  {name}" for name in names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        yield f"  and {len(names) - _MOST_NAMED:,} more"


def lines(
    images: Sequence[EncodedImage],
    names: Sequence[str],
    settings: DetectSettings,
    limits: HeldLimits,
) -> Iterator[str]:
    """Yield the lines on the tiles of images that have no `refusal`, and on where they are held."""
    if settings.tile_size:
        counts = [_tile_count(image, settings) for image in images]
        span = " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))
        width, height = settings.tile_size
        yield f"Tiles of {width} x {height}: {span} for an image, and {sum(counts):,} in all"
    if not limits.on_gpu:
        return
    largest_first = sorted(zip(images, names, strict=True), key=lambda each: -held_size(each[0]))
    if on_host := [name for image, name in largest_first if held_size(image) > limits.on_gpu]:
        option = f"--gpu-memory-mb {limits.gpu_memory_mb_for(held_size(largest_first[0][0]))}"
        yield from _listed(f"would be held on the host, which is slower, without {option}", on_host)
    needs = {name: need_of(image, settings) for image, name in largest_first}
    if too_large := [name for name, need in needs.items() if need > limits.for_the_cpu]:
        option = f"--host-memory-mb {-(-2 * max(needs.values()) // MB)}"
        yield from _listed(f"would fail if left to the CPU's decoders, without {option}", too_large)
