"""C structs that Python fills and kernels read, declared by the names of their fields."""

import struct
from collections.abc import Callable

import numpy as np

# The NumPy type of each C type that the structs use.
POINTER = UINT64 = "u8"
INT64, INT, UINT, DOUBLE = "i8", "i4", "u4", "f8"


class CudaStruct:
    """The layout of the C++ struct `name`, with its fields in order and aligned as in C.

    tests/gpu/test_structs.py compiles each one against its C++ declaration.

    Attributes:
        dtype: the same layout as a NumPy structured dtype.
        size: the struct's size in bytes.
        pack: takes every field as a keyword argument, and returns the struct's bytes.
    """

    def __init__(self, name: str, /, **fields: str) -> None:
        self.name = name
        self.dtype = np.dtype(list(fields.items()), align=True)
        self.size = self.dtype.itemsize
        codes = "".join(self.dtype[field].char for field in fields)
        layout = struct.Struct(f"{codes}{self.size - struct.calcsize(codes)}x")
        # Structs are packed for every image. A function with real parameters, generated as
        # namedtuple's is, takes a third of the time of NumPy or ctypes. Python passes up to 15
        # keywords without building a dict, so a struct of that kind should have no more fields.
        names = ", ".join(fields)
        self.pack: Callable[..., bytes] = eval(
            f"lambda *, {names}: pack({names})", {"pack": layout.pack}
        )

    def offset(self, field: str) -> int:
        """Return the position of a field in bytes."""
        assert self.dtype.fields
        return self.dtype.fields[field][1]


def size_check(name: str, size: int) -> str:
    """Return a line of C++ that compiles only if the struct `name` has `size` bytes."""
    return f'static_assert(sizeof({name}) == {size}, "Python expects another size");\n'
