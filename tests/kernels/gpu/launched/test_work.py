from collections import Counter

import pytest

from branchwise.kernels.gpu.work import PROGRAMS, divide
from branchwise.kernels.plan import AttentionPlan, Segment
from support.attention import random_forest

pytestmark = pytest.mark.gpu


def tasks_of(work):
    assert work.first_tasks[-1] <= len(work.tasks)
    return work.tasks[: work.first_tasks[-1]].tolist()


@pytest.mark.parametrize("tile_rows", [1, 5, 64])
@pytest.mark.parametrize("seed", range(6))
def test_each_row_reads_each_of_its_pages_once(device, seed, tile_rows):
    prefix = list(range(500, 500 + 70 * (seed // 2)))
    runs = [Segment(prefix + run.pages, 4 * len(prefix) + run.start, run.size) for run in random_forest(seed, 4)]
    plan = AttentionPlan.of(sorted(runs) if seed % 2 else runs, device)
    work, (tables, branches, positions) = divide(plan, tile_rows, 2, 4), plan.host
    read, shared, first_tasks = Counter(), work.shared.tolist(), work.first_tasks.tolist()
    for number, (leader, first_column, end_column) in enumerate(tasks_of(work)):
        assert first_tasks[leader] <= number < first_tasks[leader + 1]
        for row, common in enumerate(shared[leader], leader):
            if common > first_column:
                assert row // tile_rows == leader // tile_rows
                seen = range(first_column, min(end_column, common, positions[row] // 4 + 1))
                read.update((row, column, tables[branches[leader], column]) for column in seen)
    needed = [(row, column) for row, position in enumerate(positions) for column in range(position // 4 + 1)]
    assert read == Counter((row, column, tables[branches[row], column]) for row, column in needed)


def test_a_shared_prefix_is_read_once_for_a_tile_and_split(device):
    plan = AttentionPlan.of([Segment([*range(128), 200 + branch], 2048, 1) for branch in range(16)], device)
    columns = [end - first for _, first, end in tasks_of(divide(plan, 16, 8, 16))]
    assert (sum(columns), max(columns)) == (128 + 16, 8)


@pytest.mark.parametrize("rows", [1, 1100])
def test_scratch_memory_does_not_grow_with_the_context(device, rows):
    work = divide(AttentionPlan.of([Segment(range(2**16), 2**20 - rows, rows)], device), 16, 8, 16)
    assert {leader for leader, _, _ in tasks_of(work)} == set(range(0, rows, 16))
    assert len(work.tasks) <= rows // 16 + 2 + PROGRAMS // 8
