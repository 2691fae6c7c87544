"""The backend for CPUs, compiled by Numba for the processor at hand. Its operations take and return fp32.

Every kernel adds up a row's numbers in an order that the rest of the batch cannot change, so a row's result is the
same to the last bit however it is batched, chunked or recomputed.
"""

from branchwise.kernels.cpu.arrays import adopt
from branchwise.kernels.cpu.attention import attend
from branchwise.kernels.cpu.fused import fuse
from branchwise.kernels.cpu.mixture import route
from branchwise.kernels.cpu.packing import bf16_linear, experts, fp8_linear, int8_linear, linear
from branchwise.kernels.cpu.rowwise import add_rms_norm, rms_norm, rope_store, silu_mul, store
from branchwise.kernels.cpu.sampling import sample
from branchwise.kernels.cpu.threads import share_cores
from branchwise.kernels.reference import capturable

__all__ = [
    "add_rms_norm",
    "adopt",
    "attend",
    "bf16_linear",
    "capturable",
    "experts",
    "fp8_linear",
    "fuse",
    "int8_linear",
    "linear",
    "rms_norm",
    "rope_store",
    "route",
    "sample",
    "share_cores",
    "silu_mul",
    "store",
]
