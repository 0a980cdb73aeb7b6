"""Operations on 64-bit words that Numba lacks. Every word is signed, so that types never mix."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from triton_letterbox.runtime.native import CPU_FEATURES, CPU_NAME, native

_WORD = ir.IntType(64)
# Before Zen 3, AMD's pdep is a microcoded loop that is slower than the portable code.
HAS_FAST_PDEP = "+bmi2" in CPU_FEATURES.split(",") and CPU_NAME not in ("znver1", "znver2")

# Numba would keep a byte unsigned, and compile a helper once more for a literal argument.
widen = cast("Callable[[Any], int]", np.int64)


def _unary(emit: Callable[[Any, Any], Any]) -> Callable[[int], int]:
    def define(typing: Any, word: Any) -> Any:
        return types.int64(types.int64), lambda _, builder, __, words: emit(builder, *words)

    return cast("Callable[[int], int]", intrinsic(define))


def _binary(emit: Callable[[Any, Any, Any], Any]) -> Callable[[int, int], int]:
    def define(typing: Any, first: Any, second: Any) -> Any:
        signature = types.int64(types.int64, types.int64)
        return signature, lambda _, builder, __, words: emit(builder, *words)

    return cast("Callable[[int, int], int]", intrinsic(define))


def _emit_pdep(builder: Any, word: Any, mask: Any) -> Any:
    kind = ir.FunctionType(_WORD, (_WORD, _WORD))
    pdep = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.bmi.pdep.64")
    return builder.call(pdep, (word, mask))


def _emit_top_bits(builder: Any, word: Any, count: Any) -> Any:
    rest = builder.and_(builder.not_(count), _WORD(63))  # two shifts, since the count may be 0
    return builder.lshr(builder.lshr(word, _WORD(1)), rest)


count_ones = _unary(lambda builder, word: builder.ctpop(word))
trailing_zeros = _unary(lambda builder, word: builder.cttz(word, cgutils.false_bit))  # 64 for 0
# Both shift zeros in, and read only the low 6 bits of the count.
shift_left = _binary(lambda builder, word, n: builder.shl(word, builder.and_(n, _WORD(63))))
shift_right = _binary(lambda builder, word, n: builder.lshr(word, builder.and_(n, _WORD(63))))
top_bits = _binary(_emit_top_bits)
_swap_bytes = _unary(lambda builder, word: builder.bswap(word))
_pdep = _binary(_emit_pdep)


def _checked_pointer(context: Any, builder: Any, kind: Any, value: Any, at: Any) -> Any:
    """Emit the address of 8 bytes of an array, and an IndexError if they are not all within it."""
    array = context.make_array(kind)(context, builder, value)
    is_long = builder.icmp_signed(">", array.nitems, _WORD(7))
    places = builder.select(is_long, builder.sub(array.nitems, _WORD(7)), _WORD(0))
    with cgutils.if_unlikely(builder, builder.icmp_unsigned(">=", at, places)):
        context.call_conv.return_user_exc(builder, IndexError, ("index is out of bounds",))
    return builder.bitcast(builder.gep(array.data, [at]), _WORD.as_pointer())


def _define_load(typing: Any, array: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load(_checked_pointer(context, builder, array, *values), align=1)

    return (types.int64(array, types.int64), emit) if array.is_c_contig else None


def _define_store(typing: Any, array: Any, at: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        builder.store(values[2], _checked_pointer(context, builder, array, *values[:2]), align=1)

    is_allowed = array.is_c_contig and array.mutable
    return (types.void(array, types.int64, types.int64), emit) if is_allowed else None


# These read and write the little-endian word at any offset in an array of bytes.
load_word: Callable[[Any, int], int] = intrinsic(_define_load)
store_word: Callable[[Any, int, int], None] = intrinsic(_define_store)


@native(inline=True)
def peek(stream: Any, position: int) -> int:
    """Return a word whose top 57 bits, at least, are those of the stream from bit `position`."""
    return _swap_bytes(load_word(stream, position >> 3)) << (position & 7)


@native(inline=True)
def find_one(word: int, skipped: int, marker: int) -> int:
    """Return the place of the lowest one in `word` but for `skipped` of them, or 64 if it has none.

    The lowest one in `marker` must be at the place `skipped`, which saves a step.
    """
    if HAS_FAST_PDEP:
        return trailing_zeros(_pdep(marker, word))
    for _ in range(skipped >> 2):
        word &= word - 1
        word &= word - 1
        word &= word - 1
        word &= word - 1
    # The usual counts take no branch, since none could be predicted.
    pair = skipped >> 1 & 1
    word &= word - pair
    word &= word - pair
    return trailing_zeros(word & word - (skipped & 1))
