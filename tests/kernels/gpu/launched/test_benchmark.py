from itertools import cycle

import pytest

from branchwise.kernels.gpu import attention
from branchwise.kernels.gpu.benchmark import Heads, Workload, contenders, report

pytestmark = pytest.mark.gpu

HEADS = Heads("tiny", 4, 2, 64)


def test_the_report_has_both_times_and_their_ratio(device, capsys):
    times = cycle([0.010, 0.025])
    workloads = [Workload("decode", 3, 32, 16), Workload("prefill", 1, 32, 16, rows=9)]
    report([HEADS], workloads, device, lambda call: next(times))
    assert capsys.readouterr().out.splitlines()[2:] == [
        "| tiny | decode | 3 | 32 | 16 | 10.0 | 25.0 | 2.50 (2.50 to 2.50) |",
        "| tiny | prefill | 1 | 32 | 16 | 10.0 | 25.0 | 2.50 (2.50 to 2.50) |",
    ]


def test_a_wrong_kernel_is_not_timed(device, monkeypatch):
    monkeypatch.setattr(attention, "attend", lambda queries, *rest: queries)
    with pytest.raises(AssertionError, match="not close"):
        contenders(HEADS, Workload("decode", 2, 0, 16), device)
