"""The 8-bit tile, compiled for each kind of processor. It is also run, wherever this processor can."""

import os
import platform
import subprocess
import sys

import pytest
import torch

from branchwise.kernels.cpu import amx, packing
from branchwise.kernels.cpu.simd import FEATURES

_SCRIPT = """
import sys, numba, numpy as np
from branchwise.kernels.cpu.dot_tiles import INTEGER_ROWS, TILE_COLUMNS, panel_tile

@numba.njit
def multiply(c, a, b, bias, ones, rows):
    sides = (c, 0, TILE_COLUMNS), (a, 0, 16), (b, 0, TILE_COLUMNS), (b, 0, 0)
    panel_tile(*sides, rows, 16, False, True, ((bias, 0, 0), (ones, 0, 0), (ones, 0, 0)))

rng = np.random.default_rng(0)
a, b = rng.integers(1, 128, (6, 16, 4), np.uint8), rng.integers(-64, 65, (16, TILE_COLUMNS, 4), np.int8)
c, bias = np.zeros((6, TILE_COLUMNS), np.float32), np.arange(TILE_COLUMNS, dtype=np.int32)
arguments = c, a.view(np.int32), b.view(np.int32), bias, np.ones(TILE_COLUMNS, np.float32)
multiply.compile((*map(numba.typeof, arguments), numba.int64))
print(*multiply.inspect_asm().values())
for rows in range(1, INTEGER_ROWS + 1) if sys.argv[1] == "True" else ():
    multiply(*arguments, rows)
    np.testing.assert_array_equal(c[:rows], np.einsum("rdk,dck->rc", a[:rows], b, dtype=np.int32) + bias)
"""
_AVX2, _AVX512 = "+avx,+avx2,+fma,+f16c", "+avx,+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="llvmlite has only its own architecture's code generator")
@pytest.mark.parametrize(
    ("features", "instruction", "register"),
    [
        (f"{_AVX512},+avx512vnni", "vpdpbusd", "zmm"),
        (f"{_AVX2},+avxvnni", "vpdpbusd", "ymm"),
        (_AVX512, "vpmaddubsw", "zmm"),
        (_AVX2, "vpmaddubsw", "ymm"),
        ("+sse2", "pmullw", "xmm"),
    ],
    ids=["AVX-512 VNNI", "AVX-VNNI", "AVX-512", "AVX2", "plain"],
)
def test_the_tile_uses_the_processors_instruction_and_gives_exact_sums(features, instruction, register):
    runs = set(features.split(",")) <= set(FEATURES.split(","))
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    done = subprocess.run([sys.executable, "-P", "-c", _SCRIPT, str(runs)], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert any(instruction in line and register in line for line in done.stdout.decode().splitlines())


_AMX_SCRIPT = """
import numba, numpy as np
from branchwise.kernels.cpu.amx import amx_tile

@numba.njit
def multiply(a):
    amx_tile((a, 0, 32), (a, 0, 16), (a, 0, 32), (a, 0, 0), len(a))

multiply.compile((numba.int32[::1],))
print(*multiply.inspect_asm().values())
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="llvmlite has only its own architecture's code generator")
def test_the_amx_tile_compiles():
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": f"{_AVX512},+amx-tile,+amx-int8"}
    done = subprocess.run([sys.executable, "-P", "-c", _AMX_SCRIPT], env=environment, capture_output=True)
    assert b"tdpbusd" in done.stdout, done.stderr.decode()


@pytest.mark.skipif(not amx.available(), reason="this processor has no AMX")
@pytest.mark.parametrize("rows", [33, 64, 96, 97, 200])
def test_amx_gives_the_same_bits_as_the_register_tile(rows):
    torch.manual_seed(rows)
    weight, bias, x = torch.randn(130, 320), torch.randn(130), torch.randn(rows, 320)
    on_amx, plain = (packing.PackedLinear(packing._pack_int8(weight, bias), each)(x) for each in (True, False))
    assert torch.equal(on_amx, plain)
