"""The kernels take tensors or NumPy arrays. A decoder passes arrays, which halves the cost of a layer's Python."""

from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from branchwise.kernels.cpu.jit import kernel
from branchwise.kernels.cpu.simd import LANES
from branchwise.kernels.cpu.threads import follow_torch_threads

Array = np.ndarray[Any, Any]
Data = TypeVar("Data", Tensor, Array)

NO_FLOATS = np.empty(0, np.float32)  # stands for None in a kernel, where None would make Numba compile it again


def adopt(tensor: Tensor) -> Array:
    follow_torch_threads()  # every pass starts here, on whichever thread runs it
    return as_array(tensor)


def as_array(data: Tensor | Array) -> Array:
    """Numba has no fp16, so int16 stands for it."""
    if isinstance(data, np.ndarray):
        return data
    return (data.view(torch.int16) if data.dtype == torch.float16 else data).numpy()


def as_tensor(data: Tensor | Array) -> Tensor:
    tensor = torch.as_tensor(data)
    return tensor.view(torch.float16) if tensor.dtype == torch.int16 else tensor


def like(given: Data, result: Array) -> Data:
    return result if isinstance(given, np.ndarray) else torch.from_numpy(result)


@kernel()
def aligned_rows(rows: int, width: int) -> Array:
    """Allocates fp32 that begins at a cache line. Numba's own arrays may begin halfway, and split every vector."""
    memory = np.empty(rows * width + LANES, np.float32)
    start = -np.int64(memory.ctypes.data) // 4 % LANES
    return memory[start : start + rows * width].reshape(rows, width)
