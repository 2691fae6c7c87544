import asyncio
import math

import pytest

from branchwise.engine import BestOfN, Math, Strategy
from branchwise.engine.cascade import Stage, deciding_score, search_stages
from branchwise.engine.search.run import search
from support.fakes import Rule, scripted_engine


@pytest.mark.parametrize(
    ("answer", "score", "consensus", "expected"),
    [("7", 0.8, 1, 0.8), ("7", 0.8, 0.5, 2 / 3), ("7", 1, 0.1, 1), ("7", 0, 0, 0), (None, 0.8, 1, -math.inf)],
    ids=["unanimous", "split", "one of many programs that pass", "no support", "no answer"],
)
def test_the_share_of_the_vote_multiplies_a_scores_odds(answer, score, consensus, expected):
    assert deciding_score(answer, score, consensus) == pytest.approx(expected)


@pytest.mark.parametrize(("solutions", "answering"), [(["so 7"], "first"), (["so 6", "so 7", "so 8"], "last")])
def test_a_stage_whose_solutions_disagree_passes_the_question_on(solutions, answering):
    strategy = Strategy(BestOfN(8), Rule(lambda _: 0.8), 96, task=Math())
    stages = [
        Stage("first", scripted_engine(solutions), strategy, 0.8),
        Stage("last", scripted_engine(["9"]), strategy),
    ]
    stage, _ = asyncio.run(search_stages(stages, lambda stage, _: search(stage.engine.tree("?", stage.strategy))))
    assert stage.name == answering
