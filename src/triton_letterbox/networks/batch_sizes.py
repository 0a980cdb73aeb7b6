"""The few batch sizes that a network has sessions for, and how to cut a batch into them."""

import functools

_USUAL = (1, 4, 8, 16, 32)
# The most crops that a second model runs at once. A call with more queues them in parts, which
# takes no more memory and saves the waits for the GPU in between.
MOST_CROPS = _USUAL[-1]
# The tensors of the largest batch stay under this. A heavy network fills a GPU with a small batch.
_MOST_TENSOR_BYTES = 1 << 30
_MOST_COPIES = 4
_CALL_COST = 2  # in images, for a session that runs beside the others


def usual_sizes(most: int, tensor_bytes: int) -> tuple[int, ...]:
    """Return the sizes for batches of up to `most`, if one image needs `tensor_bytes` at a time."""
    sizes = [size for size in _USUAL if size < most] + [most]
    return tuple(size for size in sizes if size == 1 or size * tensor_bytes <= _MOST_TENSOR_BYTES)


def with_copies(sizes: tuple[int, ...], most: int) -> tuple[int, ...]:
    """Repeat the largest size, so that a batch of `most` can run in parts at the same time."""
    return sizes + sizes[-1:] * (min(most // sizes[-1], _MOST_COPIES) - 1)


@functools.cache
def cut(count: int, sizes: tuple[int, ...], most: int) -> tuple[tuple[int, int], ...]:
    """Return the cheapest calls for `count` images, each as its images and its padded size.

    A call has at most `most` images. The calls run side by side, so each entry of `sizes` is used
    once before any is used again. With 1, 4, 8, 16 and 16, 19 images are (16, 16) and (3, 4).
    """
    choices: dict[int, tuple[int, ...]] = {0: ()}  # the cheapest sizes that hold so many images
    for size in reversed(sizes):
        for held, chosen in [*choices.items()]:
            total, more = min(held + min(size, most), count), (*chosen, size)
            if total not in choices or _cost(more) < _cost(choices[total]):
                choices[total] = more
    calls, left = [], count
    for size in choices[max(choices)]:
        calls.append((taken := min(size, most, left), size))
        left -= taken
    return (*calls, *(cut(left, sizes, most) if left else ()))


def _cost(sizes: tuple[int, ...]) -> int:
    return sum(sizes) + _CALL_COST * len(sizes)
