"""exp, max and rounding in forms that LLVM can vectorize, and the pieces of its IR that `tiles` shares."""

import math
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, config
from numba.extending import intrinsic

LANES = 16
FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES

I32, I64, F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()


def call(builder: Any, name: str, result: Any, *args: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args, **options)


def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, "llvm.fmuladd." + ("f32" if a.type == F32 else f"v{LANES}f32"), a.type, a, b, c)


def _exp(_: Any, x: Any) -> Any:
    """e^x in fp32, to 3 parts in 10^7, with x held to [-87, 87]: 2^n times a Taylor polynomial of the remainder."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x = builder.select(builder.fcmp_ordered("<", args[0], F32(-87)), F32(-87), args[0])
        x = builder.select(builder.fcmp_ordered(">", x, F32(87)), F32(87), x)
        rounder = F32(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits
        shifted = fma(builder, x, F32(1 / math.log(2)), rounder)
        n = builder.fsub(shifted, rounder)
        coarse = 355 / 512  # ln 2 in few enough bits that its product with n is exact
        rest = fma(builder, n, F32(coarse - math.log(2)), fma(builder, n, F32(-coarse), x))
        series = F32(1 / math.factorial(6))
        for power in range(5, -1, -1):
            series = fma(builder, series, rest, F32(1 / math.factorial(power)))
        exponent = builder.shl(builder.add(builder.bitcast(shifted, I32), I32(127)), I32(23))
        return builder.fmul(series, builder.bitcast(exponent, F32))

    return types.float32(types.float32), emit


def _maximum(_: Any, a: Any, b: Any) -> Any:
    """max, free to ignore NaN: only then is a loop of them vectorized."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call(builder, "llvm.maxnum.f32", F32, *args, fastmath=("nnan", "nsz"))

    return types.float32(types.float32, types.float32), emit


def _narrow(_: Any, x: Any, array: Any) -> Any:
    """Rounds x to an element of an array of fp32, of the fp16 that int16 stands for, or of bf16 (uint16)."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if array.dtype == types.float32:
            return args[0]
        if array.dtype == types.uint16:  # to the nearest, and to even on a tie. A carry could turn NaN into a number
            bits = builder.bitcast(args[0], I32)
            half = builder.add(builder.and_(builder.lshr(bits, I32(16)), I32(1)), I32(0x7FFF))
            bits = builder.select(builder.fcmp_unordered("uno", args[0], args[0]), I32(-1), builder.add(bits, half))
            return builder.trunc(builder.lshr(bits, I32(16)), ir.IntType(16))
        return builder.bitcast(builder.fptrunc(args[0], ir.HalfType()), ir.IntType(16))

    return array.dtype(types.float32, array), emit


exp = intrinsic(_exp)
narrow = intrinsic(_narrow)
maximum = intrinsic(_maximum)
