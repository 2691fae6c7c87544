"""An evaluation keeps its results on disk, so that its memory does not grow with them."""

import gc
import tracemalloc
from collections import deque

from branchwise.engine import BestOfN, Strategy
from branchwise.engine.problem import Problem
from support.evaluation import evaluate
from support.fakes import scripted_engine


def test_a_finished_problem_leaves_only_a_few_numbers_in_memory(tmp_path):
    engine = scripted_engine(["add\n7", "try\n8"], pages=32)
    engine.generator.runtime.executor.batches = deque(maxlen=0)  # the fake's own record grows
    problems, held = [Problem(str(number), f"{number:04}", "7") for number in range(401)], {}

    def measure(done, _):
        if done in (100, 400):
            gc.collect()  # finished trees are cycles
            held[done] = tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        evaluate(engine, problems, Strategy(BestOfN(1), budget=8), tmp_path, 1, measure, lambda *_: True)
    finally:
        tracemalloc.stop()
    assert (held[400] - held[100]) / 300 < 400  # a row alone takes over 1,000
