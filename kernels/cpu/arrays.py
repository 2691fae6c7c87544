"""The kernels take tensors or NumPy arrays. A decoder passes arrays, which halves the cost of a layer's Python."""

from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from branchwise.kernels.cpu.jit import follow_torch_threads

Array = np.ndarray[Any, Any]
Data = TypeVar("Data", Tensor, Array)


def adopt(tensor: Tensor) -> Array:
    follow_torch_threads()  # every pass starts here, on whichever thread runs it
    return tensor.numpy()


def as_array(data: Tensor | Array) -> Array:
    return data if isinstance(data, np.ndarray) else data.numpy()


def like(given: Data, result: Array) -> Data:
    return result if isinstance(given, np.ndarray) else torch.from_numpy(result)
