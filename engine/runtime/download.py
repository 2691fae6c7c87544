"""Asynchronous device-to-host copies: the only way that results leave a device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Arrays = list[np.ndarray[Any, Any]]


class Download:
    """Copies tensors to the host, after the work that is queued now. Work that is queued later does not hold it up."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        on_gpu = tensors and tensors[0].is_cuda
        self._done = torch.cuda.current_stream(tensors[0].device).record_event() if on_gpu else None

    def wait(self) -> Arrays:
        if self._done:
            self._done.synchronize()
        return self._arrays()

    def poll(self) -> Arrays | None:
        return None if self._done and not self._done.query() else self._arrays()

    def _arrays(self) -> Arrays:
        return [copy.numpy() for copy in self._copies]
