"""What a HEIF item and a track's first sample have in common."""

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
    """Colour or alpha, with its size before any crop or turn."""

    width: int
    height: int
    properties: Properties
    tiles: list[Coded]


def find(properties: Properties, kind: bytes) -> memoryview:
    """The first payload of this type. Raises KeyError if there is none."""
    for name, payload in properties:
        if name == kind:
            return payload
    raise KeyError(kind)
