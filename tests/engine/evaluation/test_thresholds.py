import numpy as np
import pytest

from branchwise.engine import BestOfN, Math, Strategy
from branchwise.engine.evaluation.cascade import StageResults
from branchwise.engine.problem import Problem
from support.evaluation import evaluate
from support.fakes import Rule, scripted_engine
from support.labels import write_rows


def test_a_threshold_fitted_to_noise_looks_free_only_until_it_is_cross_validated(tmp_path):
    """The first stage's scores say nothing, and it is right half of the time. The last is always right."""
    random, tuned, validated = np.random.default_rng(0), [], []
    for trial in range(20):
        stages = {"small": random.random(20) < 0.5, "large": np.ones(20, bool)}
        for name, verdicts in stages.items():
            rows = [
                {"id": n, "predicted": "1", "score": random.random(), "correct": bool(x)}
                for n, x in enumerate(verdicts)
            ]
            (tmp_path / f"{trial}{name}").mkdir()
            write_rows(tmp_path / f"{trial}{name}/predictions.jsonl", rows)
        results = StageResults({name: tmp_path / f"{trial}{name}" for name in stages}, [None])
        chosen = results.choose(0)
        tuned += [point["value"] for point in results.curve() if point["threshold"] >= chosen]
        validated.append(results.cross_validated(0).value)
    assert (min(tuned), 0.9 < np.mean(validated) < 0.99) == (1, True)


@pytest.mark.parametrize(("solutions", "answering"), [(["so 7"], "first"), (["so 6", "so 7", "so 8"], "last")])
def test_a_stored_answer_whose_vote_was_split_is_passed_on(tmp_path, solutions, answering):
    problems, strategy = [Problem("0", "?", "7")], Strategy(BestOfN(8), Rule(lambda _: 0.8), 96, task=Math())
    folders = {name: tmp_path / name for name in ("first", "last")}
    for folder in folders.values():
        evaluate(scripted_engine(solutions), problems, strategy, folder)
    rest = {"resumed_problems": 0, "left_out_problems": 0, "page_size": 1, "kv_heads_per_rank": [], "data_digest": ""}
    _, answered = StageResults(folders, [0.8]).write(tmp_path, [0.8], Math(), **rest)
    assert answered[answering] == 1
