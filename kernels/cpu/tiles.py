"""Register tiles of matrix products, written as LLVM's IR, since it does not find them by itself.

The IR names vector widths, not instructions, so it compiles to AVX-512, AVX2 or NEON alike. An operand is a tuple of
(array, offset, row stride). Two variations read pages in place: an array of the rows' offsets for the stride, and a
tuple of four offsets, one for each quarter of the columns. Numba has no narrow floats, so the array's type stands for a
format:

    int16: fp16    uint16: bf16    uint8: e4m3    uint32: two bf16    int32: four int8
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from branchwise.kernels.cpu.simd import F32, FEATURES, I32, I64, LANES, call, fma

PIECE = 4
TILE_ROWS = 6
# 6 x 64 sums fill 24 of AVX-512's 32 registers, and 6 x 16 fill 12 of AVX2's 16.
TILE_COLUMNS = 64 if "+avx512f" in FEATURES else LANES
E4M3_SHRINKAGE = 256  # e4m3 is widened by moving its bits into an fp16, whose exponent's bias is greater by 8

_I8, _I16 = ir.IntType(8), ir.IntType(16)
FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)

Sums = dict[tuple[int, int], Any]  # by (row, vector)


def pick(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(lanes))


def join(builder: Any, vectors: list[Any]) -> Any:
    if len(vectors) == 1:
        return vectors[0]
    low, high = join(builder, vectors[: len(vectors) // 2]), join(builder, vectors[len(vectors) // 2 :])
    return pick(builder, low, high, list(range(2 * low.type.count)))


def _splat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
    return pick(builder, first, first, [0] * LANES)


class Matrix:
    def __init__(self, context: Any, builder: Any, kind: Any, operand: Any, columns: int = LANES) -> None:
        array, offset, stride = cgutils.unpack_tuple(builder, operand)
        self.builder, self.dtype = builder, kind[0].dtype
        data = context.make_array(kind[0])(context, builder, array).data
        offsets = cgutils.unpack_tuple(builder, offset) if isinstance(kind[1], types.BaseTuple) else [offset]
        self.pieces = [builder.gep(data, [offset]) for offset in offsets]
        self.piece_columns = columns // len(offsets)
        self.row_offset: Callable[[Any], Any] = lambda row: builder.mul(row, stride)
        if isinstance(kind[2], types.Array):
            table = context.make_array(kind[2])(context, builder, stride).data
            self.row_offset = lambda row: builder.load(builder.gep(table, [row]))

    def address(self, row: Any, column: Any, piece: int = 0) -> Any:
        return self.builder.gep(self.pieces[piece], [self.builder.add(self.row_offset(row), column)])

    def splat(self, row: int, column: Any) -> Any:
        return _splat(self.builder, self.builder.load(self.address(I64(row), column)))

    def _vector_at(self, row: Any, column: int, element: Any, count: int = LANES) -> Any:
        piece, column = divmod(column, self.piece_columns) if len(self.pieces) > 1 else (0, column)
        return self.builder.bitcast(self.address(row, I64(column), piece), ir.VectorType(element, count).as_pointer())

    def load(self, row: Any, vector: int) -> Any:
        builder, size = self.builder, min(LANES, self.piece_columns)

        def read(element: Any) -> Any:
            places = [self._vector_at(row, vector * LANES + first, element, size) for first in range(0, LANES, size)]
            return join(builder, [builder.load(place, align=1) for place in places])

        if self.dtype == types.int16:
            return builder.fpext(read(ir.HalfType()), FLOATS)
        if self.dtype == types.uint8:
            halves = ir.VectorType(_I16, LANES)
            bits = builder.shl(builder.sext(read(_I8), halves), halves([7] * LANES))
            bits = builder.and_(bits, halves([0xBF80] * LANES))
            return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
        if self.dtype == types.uint16:
            return builder.bitcast(builder.shl(builder.zext(read(_I16), WORDS), WORDS([16] * LANES)), FLOATS)
        return read(F32 if self.dtype == types.float32 else I32)

    def store(self, row: int, vector: int, value: Any) -> None:
        self.builder.store(value, self._vector_at(I64(row), vector * LANES, F32), align=4)

    def prefetch(self, row: Any) -> None:
        for piece in range(len(self.pieces)):
            address = self.builder.bitcast(self.address(row, I64(0), piece), cgutils.voidptr_t)
            call(self.builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))  # read, L2, data


@contextmanager
def rolled_loop(builder: Any, count: Any) -> Iterator[Any]:
    """Yields the index. Unrolling would hoist a tile's loads and spill its sums, which can halve its speed."""
    with cgutils.for_range(builder, count) as loop:
        yield loop.index
        body = builder.block
    mark = builder.module.add_metadata(["llvm.loop.unroll.disable"])
    marks = ir.MDValue(builder.module, [], str(len(builder.module.metadata)))
    marks.operands = (marks, mark)  # a loop's metadata begins with itself
    body.terminator.set_metadata("llvm.loop", marks)


def multiply_floats(builder: Any, sums: Sums, a: Matrix, b: Matrix, upcoming: Matrix, depth: Any) -> None:
    with rolled_loop(builder, depth) as index:
        upcoming.prefetch(index)
        right = {vector: b.load(index, vector) for row, vector in sums if row == 0}
        for (row, vector), total in sums.items():
            builder.store(fma(builder, a.splat(row, index), right[vector], builder.load(total)), total)


def operand_types(*operands: Any) -> list[Any]:
    return [types.Tuple([types.unliteral(part) for part in operand]) for operand in operands]


def emit_tile(
    builder: Any, matrices: list[Matrix], sizes: Any, most: int, multiply: Callable[..., None], finish: Any = None
) -> None:
    """Emits a tile of each height up to `most`, around its inner loop. `finish` may change the sums at the end."""
    (c, a, b, upcoming), (rows, depth, accumulate) = matrices, sizes
    for height in range(1, most + 1):
        with builder.if_then(builder.icmp_signed("==", rows, I64(height))):
            cells = [(row, vector) for row in range(height) for vector in range(c.piece_columns // LANES)]
            sums = {cell: cgutils.alloca_once_value(builder, FLOATS(None)) for cell in cells}  # these become registers
            with builder.if_then(accumulate):
                for (row, vector), total in sums.items():
                    builder.store(c.load(I64(row), vector), total)
            multiply(builder, sums, a, b, upcoming, depth)
            if finish:
                finish(sums)
            for (row, vector), total in sums.items():
                c.store(row, vector, builder.load(total))


def _float_tile(columns: int) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        matrices = [Matrix(context, builder, signature.args[i], args[i], columns) for i in range(4)]
        emit_tile(builder, matrices, args[4:], TILE_ROWS, multiply_floats)

    def tile(_: Any, c: Any, a: Any, b: Any, upcoming: Any, rows: Any, depth: Any, accumulate: Any) -> Any:
        """c[:rows, :columns] (+)= a[:rows, :depth] @ b[:depth, :columns], for 1 to TILE_ROWS rows.

        It prefetches `depth` rows of `upcoming` as it goes, which may lie past the end of the array.
        """
        return types.void(*operand_types(c, a, b, upcoming), types.int64, types.int64, types.boolean), emit

    return intrinsic(tile)


narrow_tile = _float_tile(LANES)
wide_tile = _float_tile(TILE_COLUMNS)
