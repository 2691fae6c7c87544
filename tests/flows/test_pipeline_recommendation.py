import pytest

from branchwise.engine.evaluation.comparison import Evaluation
from branchwise.flows.pipeline import recommendation


def run(strategy, right):
    summary = {"strategy": strategy, "setup": {}, "data_digest": "d", "constant_accuracy": 0.1}
    summary |= {"accuracy_low": 0, "accuracy_high": 1, "flops": 1e12, "generated_tokens": 1000}
    return Evaluation(strategy, summary, {str(number): number in right for number in range(100)})


@pytest.mark.parametrize(
    ("greedy", "majority", "search", "best"),
    [
        (range(40), range(42), range(60), "search"),
        (range(40), range(42), range(43), "greedy"),
        (range(40), range(48), range(50, 100), "majority"),  # the search's gain is larger, and within noise
        (range(13), range(13), range(18), "search"),  # only the search beats the constant answer
        (range(10), range(11), range(12), None),
    ],
)
def test_a_search_is_recommended_only_if_it_is_clearly_better_than_greedy(greedy, majority, search, best):
    found = recommendation([run("greedy", greedy), run("majority", majority), run("search", search)])
    assert found.best == best
    assert ("No search is clearly better" in str(found)) == (best == "greedy")
