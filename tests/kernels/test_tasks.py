import numpy as np
import pytest

from branchwise.kernels.cpu.tasks import share, take


@pytest.mark.parametrize(("tasks", "threads"), [(0, 2), (1, 4), (10, 3), (64, 1)])
def test_a_thread_that_works_alone_does_its_own_tasks_and_then_all_the_others(tasks, threads):
    ranges, last = share(tasks, threads), np.int64(threads - 1)
    first = tasks * (threads - 1) // threads
    assert [take(ranges, last) for _ in range(tasks + 2)] == [*range(first, tasks), *range(first), -1, -1]
