"""The description of a picture, whether it comes from a HEIF item or a track's first sample."""

from dataclasses import dataclass

Properties = list[tuple[bytes, memoryview]]  # type and payload, in the order that they apply
Extent = tuple[int, int]  # start and end in the file


@dataclass(slots=True)
class Coded:
    """One AV1 or HEVC frame: a whole picture, or a tile."""

    codec: bytes
    properties: Properties
    extents: list[Extent]


@dataclass(slots=True)
class Picture:
    """A colour or alpha picture, with its size in pixels before any crop or rotation."""

    width: int
    height: int
    properties: Properties
    tiles: list[Coded]


def find(properties: Properties, kind: bytes) -> memoryview:
    """Return the payload of the first property of type `kind`. Raises KeyError if there is none."""
    for name, payload in properties:
        if name == kind:
            return payload
    raise KeyError(kind)
