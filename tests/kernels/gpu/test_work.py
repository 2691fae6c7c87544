from collections import Counter

import pytest
import torch

from branchwise.kernels.gpu.work import PROGRAMS, Task, divide
from branchwise.kernels.plan import AttentionPlan, Run
from support.attention import random_forest

CPU = torch.device("cpu")


def tasks_of(work):
    return [Task(*fields) for fields in work.tasks.tolist()]


@pytest.mark.parametrize("tile_rows", [1, 5, 64])
@pytest.mark.parametrize("seed", range(8))
def test_each_row_reads_each_of_its_pages_once_and_each_part_has_one_writer(seed, tile_rows):
    prefix = list(range(500, 500 + 50 * (seed // 2)))
    runs = [Run(prefix + run.pages, 4 * len(prefix) + run.start, run.size) for run in random_forest(seed, 4)]
    plan = AttentionPlan.of(sorted(runs) if seed % 2 else runs, CPU)
    work, (tables, branches, positions) = divide(plan, tile_rows, 2, 4), plan.host
    read, written, first_parts = Counter(), [], work.first_parts.tolist()
    for task in tasks_of(work):
        assert 0 < task.end_row - task.first_row <= tile_rows
        for row in range(task.first_row, task.end_row):
            written.append(first_parts[row] + task.part)
            assert written[-1] < first_parts[row + 1]
            seen = range(task.first_column, min(task.end_column, positions[row] // 4 + 1))
            read.update((row, column, tables[task.branch, column]) for column in seen)
    needed = [(row, column) for row, position in enumerate(positions) for column in range(position // 4 + 1)]
    assert read == Counter((row, column, tables[branches[row], column]) for row, column in needed)
    assert sorted(written) == list(range(work.parts))


def test_a_shared_prefix_is_read_once_for_a_tile_and_split():
    plan = AttentionPlan.of([Run([*range(128), 200 + branch], 2048, 1) for branch in range(16)], CPU)
    tasks = tasks_of(divide(plan, 16, 8, 16))
    assert sum(task.end_column - task.first_column for task in tasks) == 128 + 16
    assert max(task.end_column - task.first_column for task in tasks) == 16


@pytest.mark.parametrize("rows", [1, 384, 8192])
def test_scratch_memory_does_not_grow_with_the_context(rows):
    plan = AttentionPlan.of([Run(range(2**16), 2**20 - rows, rows)], CPU)
    assert divide(plan, 16, 8, 16).parts <= rows + min(rows, 16) * PROGRAMS // 8
