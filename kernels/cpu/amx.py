"""The 8-bit sums of `dot_tiles` on Intel's AMX, whose registers are matrices. It reads the same panels."""

import ctypes
import sys
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from branchwise.kernels.cpu.simd import FEATURES, I64, LANES, call
from branchwise.kernels.cpu.tiles import Matrix, operand_types, rolled_loop

SIDE = 2 * LANES  # rows and columns of a tile: four registers of sums, which leaves two for each operand
PREFETCHES = 16  # in a turn, which takes LANES words of depth

_COMPILES = {"+amx-tile", "+amx-int8", "+avx512f"} <= set(FEATURES.split(","))
_I8 = ir.IntType(8)
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
# Palette 1, and then eight registers of 16 rows of 64 bytes.
_CONFIG = bytes([1]).ljust(16, b"\0") + bytes([64, 0] * 8).ljust(32, b"\0") + bytes([16] * 8).ljust(16, b"\0")


@cache
def available() -> bool:
    """Linux lets a process use the registers only once it has asked."""
    if not (_COMPILES and sys.platform == "linux"):
        return False
    return bool(ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA) == 0)


def _multiply(builder: Any, c: Matrix, a: Matrix, b: Matrix, upcoming: Matrix, turns: Any) -> None:
    def run(name: str, *args: Any) -> None:
        call(builder, f"llvm.x86.{name}", ir.VoidType(), *args)

    def move(name: str, register: int, matrix: Matrix, row: Any, column: Any) -> None:
        address = builder.bitcast(matrix.address(row, column), cgutils.voidptr_t)
        run(name, _I8(register), address, matrix.row_offset(I64(4)))  # the stride is in bytes

    config = cgutils.global_constant(
        builder.module, builder.module.get_unique_name("amx"), cgutils.make_bytearray(_CONFIG)
    )
    run("ldtilecfg", builder.bitcast(config, cgutils.voidptr_t))
    corners = [(I64(row), I64(column)) for row in (0, LANES) for column in (0, LANES)]
    for register in range(4):
        run("tilezero", _I8(register))
    with rolled_loop(builder, turns) as turn:
        word = builder.mul(turn, I64(LANES))
        for half in (0, 1):
            move("tileloadd64", 4 + half, a, I64(half * LANES), word)
            move("tileloadd64", 6 + half, b, word, I64(half * LANES))
        for register in range(4):
            run("tdpbusd", _I8(register), _I8(4 + register // 2), _I8(6 + register % 2))
        for part in range(PREFETCHES):
            upcoming.prefetch(builder.add(builder.mul(turn, I64(PREFETCHES)), I64(part)))
    for register, corner in enumerate(corners):
        move("tilestored64", register, c, *corner)
    run("tilerelease")


def _tile(_: Any, c: Any, a: Any, b: Any, upcoming: Any, turns: Any) -> Any:
    """c[:SIDE, :SIDE] = a @ b, in integers. On another processor it is empty, and must not be called."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if _COMPILES:
            c, a, b, upcoming = (Matrix(context, builder, signature.args[i], args[i]) for i in range(4))
            _multiply(builder, c, a, b, upcoming, args[4])

    return types.void(*operand_types(c, a, b, upcoming), types.int64), emit


amx_tile = intrinsic(_tile)
