import numpy as np

from branchwise.engine.evaluation.cascade import StageResults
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
