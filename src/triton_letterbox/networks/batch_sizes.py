"""The few batch sizes that a network is called with, and how to cut a batch into them."""

import functools

USUAL = (1, 4, 8, 16, 32)
# The tensors of the largest batch stay under this. A heavy network fills a GPU with a small batch.
_MOST_TENSOR_BYTES = 1 << 30
_CALL_COST = 4  # a call of a light network takes about as long as this many more images


def usual_sizes(most: int, tensor_bytes: int) -> tuple[int, ...]:
    """Return the sizes for batches of up to `most`, if one image needs `tensor_bytes` at a time."""
    sizes = [size for size in USUAL if size < most] + [most]
    return tuple(size for size in sizes if size == 1 or size * tensor_bytes <= _MOST_TENSOR_BYTES)


@functools.cache
def cut(count: int, sizes: tuple[int, ...], most: int) -> tuple[tuple[int, int], ...]:
    """Return the cheapest calls for `count` images, each as its images and its padded size.

    A call has at most `most` images. With the usual sizes, 19 images are (16, 16) and (3, 4).
    """
    best: list[tuple[int, tuple[tuple[int, int], ...]]] = [(0, ())]
    for total in range(1, count + 1):
        calls = ((min(size, most, total), size) for size in reversed(sizes))
        choices = [
            (best[total - taken][0] + _CALL_COST + size, ((taken, size), *best[total - taken][1]))
            for taken, size in calls
        ]
        best.append(min(choices, key=lambda choice: choice[0]))
    return best[count][1]
