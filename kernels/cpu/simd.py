"""The pieces that LLVM does not vectorize by itself, written as its IR: a register tile, exp and max.

The IR names vector widths, not instructions, so it compiles to AVX-512, AVX2 or NEON alike. Numba's disk cache does not
see changes to this file: delete the `__pycache__` beside it after an edit.
"""

import math
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, config
from numba.extending import intrinsic

LANES = 16
TILE_ROWS = 6
_features = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
# 6 x 64 sums fill 24 of AVX-512's 32 registers, and 6 x 16 fill 12 of AVX2's 16.
TILE_COLUMNS = 64 if "+avx512f" in _features else LANES
E4M3_SHRINKAGE = 256  # e4m3 is widened by moving its bits into an fp16, whose exponent's bias is greater by 8

_I32, _I64, _F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
_VECTOR = ir.VectorType(_F32, LANES)


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    name = "llvm.fmuladd." + ("f32" if a.type == _F32 else f"v{LANES}f32")
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(a.type, [a.type] * 3), name)
    return builder.call(function, [a, b, c])


def _splat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(_VECTOR(ir.Undefined), scalar, _I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_I32, LANES)(None))


class _Matrix:
    """An (array, offset, row stride) operand. int16 holds fp16 bits, uint16 bf16 bits and uint8 e4m3 bits."""

    def __init__(self, context: Any, builder: Any, kind: Any, operand: Any) -> None:
        array, offset, stride = cgutils.unpack_tuple(builder, operand)
        self.builder, self.dtype = builder, kind[0].dtype
        self.base = builder.gep(context.make_array(kind[0])(context, builder, array).data, [offset])
        self.stride = stride

    def address(self, row: Any, column: Any) -> Any:
        return self.builder.gep(self.base, [self.builder.add(self.builder.mul(row, self.stride), column)])

    def _vector_at(self, row: Any, vector: int, element: Any) -> Any:
        pointer = ir.VectorType(element, LANES).as_pointer()
        return self.builder.bitcast(self.address(row, _I64(vector * LANES)), pointer)

    def load(self, row: Any, vector: int) -> Any:
        builder = self.builder
        if self.dtype == types.int16:
            return builder.fpext(builder.load(self._vector_at(row, vector, ir.HalfType()), align=2), _VECTOR)
        if self.dtype == types.uint8:
            halves = ir.VectorType(ir.IntType(16), LANES)
            bits = builder.sext(builder.load(self._vector_at(row, vector, ir.IntType(8)), align=1), halves)
            bits = builder.and_(builder.shl(bits, halves([7] * LANES)), halves([0xBF80] * LANES))
            return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), _VECTOR)
        if self.dtype == types.uint16:
            words = ir.VectorType(_I32, LANES)
            bits = builder.zext(builder.load(self._vector_at(row, vector, ir.IntType(16)), align=2), words)
            return builder.bitcast(builder.shl(bits, words([16] * LANES)), _VECTOR)
        return builder.load(self._vector_at(row, vector, _F32), align=4)

    def store(self, row: Any, vector: int, value: Any) -> None:
        self.builder.store(value, self._vector_at(row, vector, _F32), align=4)

    def prefetch(self, row: Any) -> None:
        address = self.builder.bitcast(self.address(row, _I64(0)), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(self.builder.module, kind, "llvm.prefetch.p0")
        self.builder.call(function, [address, _I32(0), _I32(2), _I32(1)])  # for reading, into L2, as data


def _emit_tile(builder: Any, operands: list[_Matrix], rows: int, vectors: int, depth: Any, accumulate: Any) -> None:
    c, a, b, upcoming = operands
    cells = [(row, vector) for row in range(rows) for vector in range(vectors)]
    sums = {cell: cgutils.alloca_once_value(builder, _VECTOR(None)) for cell in cells}  # these become registers
    with builder.if_then(accumulate):
        for row, vector in cells:
            builder.store(c.load(_I64(row), vector), sums[row, vector])
    with cgutils.for_range(builder, depth) as loop:
        upcoming.prefetch(loop.index)
        right = [b.load(loop.index, vector) for vector in range(vectors)]
        for row in range(rows):
            left = _splat(builder, builder.load(a.address(_I64(row), loop.index)))
            for vector in range(vectors):
                total = sums[row, vector]
                builder.store(_fma(builder, left, right[vector], builder.load(total)), total)
    for row, vector in cells:
        c.store(_I64(row), vector, builder.load(sums[row, vector]))


def _tile(columns: int) -> Any:
    def tile(_: Any, c: Any, a: Any, b: Any, upcoming: Any, rows: Any, depth: Any, accumulate: Any) -> Any:
        """c[:rows, :columns] (+)= a[:rows, :depth] @ b[:depth, :columns], for 1 to TILE_ROWS rows.

        It prefetches `depth` rows of `upcoming` as it goes, which may lie past the end of the array.
        """

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            operands = [_Matrix(context, builder, signature.args[i], args[i]) for i in range(4)]
            for count in range(1, TILE_ROWS + 1):
                with builder.if_then(builder.icmp_signed("==", args[4], _I64(count))):
                    _emit_tile(builder, operands, count, columns // LANES, args[5], args[6])

        matrices = [types.Tuple((kind[0], types.int64, types.int64)) for kind in (c, a, b, upcoming)]
        return types.void(*matrices, types.int64, types.int64, types.boolean), emit

    return intrinsic(tile)


narrow_tile = _tile(LANES)
wide_tile = _tile(TILE_COLUMNS)


def _exp(_: Any, x: Any) -> Any:
    """e^x in fp32, to 3 parts in 10^7, with x held to [-87, 87]: 2^n times a Taylor polynomial of the remainder."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x = builder.select(builder.fcmp_ordered("<", args[0], _F32(-87)), _F32(-87), args[0])
        x = builder.select(builder.fcmp_ordered(">", x, _F32(87)), _F32(87), x)
        rounder = _F32(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits
        shifted = _fma(builder, x, _F32(1 / math.log(2)), rounder)
        n = builder.fsub(shifted, rounder)
        coarse = 355 / 512  # ln 2 in few enough bits that its product with n is exact
        rest = _fma(builder, n, _F32(coarse - math.log(2)), _fma(builder, n, _F32(-coarse), x))
        series = _F32(1 / math.factorial(6))
        for power in range(5, -1, -1):
            series = _fma(builder, series, rest, _F32(1 / math.factorial(power)))
        exponent = builder.shl(builder.add(builder.bitcast(shifted, _I32), _I32(127)), _I32(23))
        return builder.fmul(series, builder.bitcast(exponent, _F32))

    return types.float32(types.float32), emit


def _maximum(_: Any, a: Any, b: Any) -> Any:
    """max, free to ignore NaN: only then is a loop of them vectorized."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_F32, [_F32] * 2), "llvm.maxnum.f32")
        return builder.call(function, args, fastmath=("nnan", "nsz"))

    return types.float32(types.float32, types.float32), emit


exp = intrinsic(_exp)
maximum = intrinsic(_maximum)
