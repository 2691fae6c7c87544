import os
import time
from types import SimpleNamespace

import pytest
import torch

from branchwise.kernels.cpu import threads


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="It needs two cores")
def test_threads_give_way_to_other_processes_and_come_back(monkeypatch):
    machine = SimpleNamespace(now=0.0, others=0.0)
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: machine.now))
    monkeypatch.setattr(threads, "_others_seconds", lambda: machine.others)
    monkeypatch.setattr(threads, "_load", threads._Load())
    wanted, cores = torch.get_num_threads(), len(os.sched_getaffinity(0))

    def one_pass(busy_cores):
        with threads.share_cores():
            machine.now, machine.others = machine.now + 1, machine.others + busy_cores
            return torch.get_num_threads()

    assert [one_pass(busy) for busy in (0, cores - 1, cores, 0.2, cores)] == [wanted, wanted, 1, 1, wanted]
    machine.now += 60  # a pause
    assert one_pass(0) == torch.get_num_threads() == wanted


def test_this_process_does_not_count_as_another():
    before, start, used = threads._others_seconds(), time.monotonic(), time.process_time()
    while time.process_time() < used + 0.5:
        pass
    assert threads._others_seconds() - before < len(os.sched_getaffinity(0)) * (time.monotonic() - start) - 0.3
