"""Compiling Python functions to machine code with Numba, for loops over a file's bytes.

Importing Numba takes half a second and about 100 MB. So a module that uses this one is imported
only when a GPU decoder starts, which must be ready for an ImportError.

Avoid `:=` in a compiled function, since Numba can lose track of its value.
"""

import hashlib
import inspect
import logging
import marshal
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.registry import cpu_target

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])

if numba.config.DISABLE_JIT or numba.config.BOUNDSCHECK == 0:
    raise ImportError("NUMBA_DISABLE_JIT or NUMBA_BOUNDSCHECK turns off what it needs of Numba")

# The processor that the code is for. The features are a list such as "+avx2,+bmi2,-sha".
_, CPU_NAME, CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()
# Without Numba's runtime a function cannot allocate, and passing an array counts no references.
_OPTIONS = {"boundscheck": True, "_nrt": False, "no_cfunc_wrapper": True}
_PACKAGE = __name__.partition(".")[0]


def array_of(dtype: Any, readonly: bool = False) -> Any:
    """Return the type of a contiguous 1-D array. A read-only one also takes writable arrays."""
    return numba.types.Array(numba.from_dtype(np.dtype(dtype)), 1, "C", readonly=readonly)


def native(*parameters: Any, inline: bool = False, keeps_gil: bool = False) -> Callable[[F], F]:
    """Return a decorator for a function in which an index out of bounds raises IndexError.

    Given the types of its `parameters`, such as `array_of(np.uint8)` and `numba.int64`, the
    function is compiled or read from the cache at once, and runs without the GIL. Without them it
    is a helper that only such functions can call, and that they may `inline`. A function that takes
    only microseconds `keeps_gil`, because getting it back would take longer.
    """

    def decorate(function: F) -> F:
        if not parameters:
            helper = numba.njit(no_cpython_wrapper=True, forceinline=inline, **_OPTIONS)
            return cast("F", helper(function))
        # Numba names the cache's files after the function, and looks for changes only in the
        # function's own source file. With this name, different code never shares a file.
        facts = repr((parameters, keeps_gil, _OPTIONS, CPU_NAME, CPU_FEATURES, numba.__version__))
        digest = hashlib.sha256(b"".join((facts.encode(), *_ingredients(function, set()))))
        function.__qualname__ += f"_{digest.hexdigest()[:24]}"
        nogil = not keeps_gil
        try:
            compiled = numba.njit([parameters], nogil=nogil, cache=True, **_OPTIONS)(function)
        except numba.core.errors.NumbaError:
            raise
        except Exception as error:  # no folder is writable, the disk is full, or a file is damaged
            log.warning("compiling without a cache, which NUMBA_CACHE_DIR can place: %r", error)
            compiled = numba.njit([parameters], nogil=nogil, **_OPTIONS)(function)
        return cast("F", compiled)

    return decorate


def _ingredients(value: Any, seen: set[FunctionType]) -> Iterator[bytes]:
    """Yield a constant's value, or a function's code and that of all the globals that it uses."""
    if isinstance(value, np.ndarray):
        yield repr((value.dtype, value.shape, value.tobytes())).encode()
    elif not isinstance(function := inspect.unwrap(value), FunctionType):
        yield repr(value).encode()
    elif function.__module__.startswith(_PACKAGE) and function not in seen:
        seen.add(function)
        yield marshal.dumps(function.__code__, 2)  # later versions depend on reference counts
        yield repr((function.__defaults__, getattr(value, "targetoptions", None))).encode()
        names = sorted(_names(function.__code__))
        used = [function.__globals__[name] for name in names if name in function.__globals__]
        used += [cell.cell_contents for cell in function.__closure__ or ()]
        for each in used:
            if not isinstance(each, ModuleType):
                yield from _ingredients(each, seen)
            elif each.__name__.startswith(_PACKAGE):
                for name in filter(vars(each).__contains__, names):
                    yield from _ingredients(vars(each)[name], seen)


def _names(code: CodeType) -> set[str]:
    """Return the globals and attributes that some code names, in its inner functions too."""
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)
