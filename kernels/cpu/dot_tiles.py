"""The tile of a weight's panel, on instructions that multiply two bf16 or four int8 in each 32-bit word.

Integer sums are kept as bits in the fp32 result until their last part is added. 8-bit activations are unsigned, as x86
wants them, and their instructions are chosen for the processor at hand:

    vnni     vpdpbusd, on 512 or 256 bits
    pairs    vpmaddubsw twice, added in 16 bits, and vpmaddwd once: on AVX-512 or AVX2
    plain    whatever LLVM makes of a widening product
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from branchwise.kernels.cpu.simd import F32, FEATURES, I32, I64, LANES, call
from branchwise.kernels.cpu.tiles import (
    FLOATS,
    TILE_COLUMNS,
    TILE_ROWS,
    WORDS,
    Matrix,
    emit_tile,
    join,
    multiply_floats,
    operand_types,
    pick,
    rolled_loop,
)
from branchwise.kernels.int8 import BLOCK

STEP = 2  # words of depth in one turn of the loop

_HAS = set(FEATURES.split(","))
_BITS = 512 if "+avx512bw" in _HAS else 256
_VNNI = "+avx512vnni" if _BITS == 512 else "+avxvnni"
PATH = "vnni" if _VNNI in _HAS else "pairs" if "+avx2" in _HAS else "plain"
INTEGER_ROWS = 6 if PATH == "vnni" else 4  # the others hold both words of the weights in registers
# Intel's processors with AMX have the instruction too, but their fast bf16 products are AMX's.
BF16_PRODUCTS = "+avx512bf16" in _HAS and "+amx-bf16" not in _HAS

_BYTES, _HALVES = (ir.VectorType(ir.IntType(bits), _BITS // bits) for bits in (8, 16))
_REGISTER = ir.VectorType(I32, _BITS // 32)
_PREFETCHES = STEP * TILE_COLUMNS // LANES  # in a turn: one for each cache line that it reads


def _vnni(builder: Any, total: Any, a: list[Any], b: list[Any]) -> Any:
    return call(builder, f"llvm.x86.avx512.vpdpbusd.{_BITS}", _REGISTER, total, *a, *b)


def _pairs(builder: Any, total: Any, a: list[Any], b: list[Any]) -> Any:
    names = ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512") if _BITS == 512 else ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
    halves = builder.add(*(call(builder, f"llvm.x86.{names[0]}", _HALVES, *pair) for pair in zip(a, b, strict=True)))
    return builder.add(total, call(builder, f"llvm.x86.{names[1]}", _REGISTER, halves, _HALVES(1)))


def _plain(builder: Any, total: Any, a: list[Any], b: list[Any]) -> Any:
    wide = ir.VectorType(ir.IntType(16), _BYTES.count)
    products = builder.add(
        *(builder.mul(builder.zext(x, wide), builder.sext(y, wide)) for x, y in zip(a, b, strict=True))
    )
    even, odd = (pick(builder, products, products, list(range(first, wide.count, 2))) for first in (0, 1))
    halves = builder.add(even, odd)
    for first in (0, 1):
        part = pick(builder, halves, halves, list(range(first, _HALVES.count, 2)))
        total = builder.add(total, builder.sext(part, _REGISTER))
    return total


def _add_integers(builder: Any, total: Any, a: list[Any], b: list[Any]) -> Any:
    """Adds the products on each of the processor's registers that a vector fills."""
    add, results = {"vnni": _vnni, "pairs": _pairs, "plain": _plain}[PATH], []
    total = builder.bitcast(total, WORDS)
    for first in range(0, LANES, _REGISTER.count):
        lanes = list(range(first, first + _REGISTER.count))
        left, right = ([builder.bitcast(pick(builder, x, x, lanes), _BYTES) for x in side] for side in (a, b))
        results.append(add(builder, pick(builder, total, total, lanes), left, right))
    return builder.bitcast(join(builder, results), FLOATS)


class _BFloat(ir.Type):  # type: ignore[misc]  # llvmlite has neither types nor bf16
    def _to_string(self) -> str:
        return "bfloat"


_PAIRS = ir.VectorType(_BFloat(), 2 * LANES)


def _add_bf16(builder: Any, total: Any, a: list[Any], b: list[Any]) -> Any:
    pairs = [builder.bitcast(words, _PAIRS) for words in (*a, *b)]
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)


def _multiply_words(
    add: Callable[..., Any], together: int, builder: Any, sums: Any, a: Matrix, b: Matrix, upcoming: Matrix, depth: Any
) -> None:
    with rolled_loop(builder, builder.udiv(depth, I64(STEP))) as turn:
        for part in range(_PREFETCHES):
            upcoming.prefetch(builder.add(builder.mul(turn, I64(_PREFETCHES)), I64(part)))
        for first in range(0, STEP, together):
            words = [builder.add(builder.mul(turn, I64(STEP)), I64(first + word)) for word in range(together)]
            right = {vector: [b.load(word, vector) for word in words] for row, vector in sums if row == 0}
            for (row, vector), total in sums.items():
                left = [a.splat(row, word) for word in words]
                builder.store(add(builder, builder.load(total), left, right[vector]), total)


def _panel_tile(
    _: Any, c: Any, a: Any, b: Any, upcoming: Any, rows: Any, depth: Any, accumulate: Any, last: Any, scaling: Any
) -> Any:
    """As `wide_tile`, for any panel. `scaling` is a row of corrections, a row of scales and a column of steps.

    With the `last` part, integer sums become (sums + corrections) * scales * steps.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        matrices = [Matrix(context, builder, signature.args[i], args[i], TILE_COLUMNS) for i in range(4)]
        parts = zip(signature.args[8], cgutils.unpack_tuple(builder, args[8]), strict=True)
        rescale = partial(_rescale, builder, args[7], *(Matrix(context, builder, *part) for part in parts))
        if b[0].dtype == types.int32:
            multiply = partial(_multiply_words, _add_integers, 1 if PATH == "vnni" else STEP)
            emit_tile(builder, matrices, args[4:7], INTEGER_ROWS, multiply, rescale)
        elif b[0].dtype == types.uint32:
            emit_tile(builder, matrices, args[4:7], TILE_ROWS, partial(_multiply_words, _add_bf16, 1))
        else:
            emit_tile(builder, matrices, args[4:7], TILE_ROWS, multiply_floats)

    sizes = types.int64, types.int64, types.boolean, types.boolean
    return types.void(*operand_types(c, a, b, upcoming), *sizes, types.Tuple(operand_types(*scaling))), emit


def _rescale(builder: Any, last: Any, corrections: Matrix, scales: Matrix, steps: Matrix, sums: Any) -> None:
    with builder.if_then(last):
        for (row, vector), total in sums.items():
            whole = builder.add(builder.bitcast(builder.load(total), WORDS), corrections.load(I64(0), vector))
            result = builder.sitofp(whole, FLOATS)
            for factor in (scales.load(I64(0), vector), steps.splat(row, I64(0))):
                result = builder.fmul(result, factor, flags=["nsz"])  # with no flag, Numba lets LLVM change the order
            builder.store(result, total)


def _rotate(_: Any, array: Any, offset: Any) -> Any:
    """Rotates the BLOCK floats at `offset` in place, by the fast Walsh-Hadamard transform."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data, kind = context.make_array(array)(context, builder, args[0]).data, ir.VectorType(F32, BLOCK)
        address = builder.bitcast(builder.gep(data, [args[1]]), kind.as_pointer())
        block = builder.load(address, align=4)
        for bit in (1 << power for power in range(BLOCK.bit_length() - 1)):
            signs = kind([-1.0 if lane & bit else 1.0 for lane in range(BLOCK)])
            partners = pick(builder, block, block, [lane ^ bit for lane in range(BLOCK)])
            block = call(builder, f"llvm.fmuladd.v{BLOCK}f32", kind, block, signs, partners)
        builder.store(block, address, align=4)

    return types.void(array, types.int64), emit


panel_tile = intrinsic(_panel_tile)
rotate_block = intrinsic(_rotate)
