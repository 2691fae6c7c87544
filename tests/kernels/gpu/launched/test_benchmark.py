from itertools import cycle

import pytest

from branchwise.kernels.gpu import attention, benchmark
from branchwise.kernels.gpu.benchmark import Heads, Workload, contenders, measure

pytestmark = pytest.mark.gpu

HEADS = Heads("tiny", 4, 2, 64)


@pytest.mark.parametrize("load", [Workload("decode", 3, 32, 16), Workload("prefill", 1, 32, 16, rows=9)], ids=str)
def test_the_three_agree_and_their_times_are_compared(device, monkeypatch, load):
    times = cycle([10, 25, 40])
    monkeypatch.setattr(benchmark, "_microseconds", lambda call: next(times))
    figures = measure(HEADS, load, device)
    assert (figures["microseconds"], figures["speed-up over no sharing"], figures["speed-up over PyTorch"]) == (
        10,
        2.5,
        4,
    )


def test_a_wrong_kernel_is_not_timed(device, monkeypatch):
    monkeypatch.setattr(attention, "attend", lambda queries, *rest: queries)
    with pytest.raises(AssertionError, match="not close"):
        contenders(HEADS, Workload("decode", 2, 0, 16), device)
