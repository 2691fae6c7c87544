"""The register tile of `kernels.int8`, and its rotation. An int32 in an operand is the bytes of four depths.

Activations are unsigned, as x86 wants them. The instructions are chosen for the processor at hand:

    vnni     vpdpbusd, on 512 or 256 bits
    pairs    vpmaddubsw twice, added in 16 bits, and vpmaddwd once: on AVX-512 or AVX2
    plain    whatever LLVM makes of a widening product
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from branchwise.kernels.cpu.simd import F32, FEATURES, I32, I64, LANES, call
from branchwise.kernels.cpu.tiles import (
    FLOATS,
    TILE_COLUMNS,
    WORDS,
    Matrix,
    for_each_height,
    join,
    pick,
    rolled_loop,
    zeros,
)
from branchwise.kernels.int8 import BLOCK

STEP = 2  # words of depth in one turn of the loop

_HAS = set(FEATURES.split(","))
_BITS = 512 if "+avx512bw" in _HAS else 256
_VNNI = "+avx512vnni" if _BITS == 512 else "+avxvnni"
PATH = "vnni" if _VNNI in _HAS else "pairs" if "+avx2" in _HAS else "plain"
INTEGER_ROWS = 6 if PATH == "vnni" else 4  # the others hold both words of the weights in registers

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


def _by_register(builder: Any, add: Callable[..., Any], total: Any, a: list[Any], b: list[Any]) -> Any:
    """`add`, on each of the processor's registers that a vector fills."""
    results = []
    for first in range(0, LANES, _REGISTER.count):
        lanes = list(range(first, first + _REGISTER.count))
        left, right = ([builder.bitcast(pick(builder, x, x, lanes), _BYTES) for x in side] for side in (a, b))
        results.append(add(builder, pick(builder, total, total, lanes), left, right))
    return join(builder, results)


def _multiply(builder: Any, sums: Any, a: Matrix, b: Matrix, upcoming: Matrix, turns: Any) -> None:
    add, together = {"vnni": (_vnni, 1), "pairs": (_pairs, STEP), "plain": (_plain, STEP)}[PATH]
    with rolled_loop(builder, turns) as turn:
        for part in range(_PREFETCHES):
            upcoming.prefetch(builder.add(builder.mul(turn, I64(_PREFETCHES)), I64(part)))
        for first in range(0, STEP, together):
            words = [builder.add(builder.mul(turn, I64(STEP)), I64(first + word)) for word in range(together)]
            right = {vector: [b.load(word, vector) for word in words] for row, vector in sums if row == 0}
            for (row, vector), total in sums.items():
                left = [a.splat(row, word) for word in words]
                builder.store(_by_register(builder, add, builder.load(total), left, right[vector]), total)


def _tile(
    _: Any, c: Any, a: Any, b: Any, upcoming: Any, bias: Any, left: Any, right: Any, rows: Any, turns: Any
) -> Any:
    """c = left * (a @ b + bias) * right, for a column of scales and a row of them, over `turns` * STEP words."""

    def body(builder: Any, *operands: Any) -> None:
        c, a, b, upcoming, bias, left, right, rows, turns = operands
        sums = zeros(builder, WORDS, rows, TILE_COLUMNS)
        for (row, vector), total in sums.items():
            builder.store(bias.load(I64(row), vector), total)
        _multiply(builder, sums, a, b, upcoming, turns)
        for (row, vector), total in sums.items():
            scale = builder.fmul(left.splat(row, I64(0)), right.load(I64(0), vector))
            c.store(row, vector, builder.fmul(builder.sitofp(builder.load(total), FLOATS), scale))

    return for_each_height((c, a, b, upcoming, bias, left, right), (types.int64,), body, INTEGER_ROWS)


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


integer_tile = intrinsic(_tile)
rotate_block = intrinsic(_rotate)
