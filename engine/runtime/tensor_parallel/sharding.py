"""Adds up the ranks' parts."""

import time

import deepspeed
from torch import Tensor


class AllReduce:
    def __init__(self) -> None:
        self.seconds = 0.0  # host time: on a GPU, only the time to queue it

    def __call__(self, tensor: Tensor) -> None:
        start = time.perf_counter()
        deepspeed.comm.all_reduce(tensor)
        self.seconds += time.perf_counter() - start
