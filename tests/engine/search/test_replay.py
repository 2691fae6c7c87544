import json
from dataclasses import replace

import pytest

from branchwise.engine import (
    MCTS,
    Adaptive,
    Beam,
    BestOfN,
    Confidence,
    EarlyStop,
    Greedy,
    Problem,
    Strategy,
    load_verifier,
)
from branchwise.engine.search.runtime_policy import handle_of
from support.evaluation import evaluate
from support.fakes import Rule, scripted_engine
from support.reward_models import save_trl

SOLUTIONS = ["add\nso 1", "add\nagain\nso 2", "take away\nso 2", "take away\nand halve\nso 1", "x" * 99]
PROBLEMS = [Problem(str(number), f"{number} is a question of several pages", "1") for number in range(8)]


class Tapping(Rule):
    """Like a head, it cannot score without the model."""

    taps = (1,)

    async def score(self, node):
        assert handle_of(node).state != (), "asked to score a replayed step"
        return await super().score(node)


def run(folder, strategy, reuse=()):
    engine = scripted_engine(SOLUTIONS)
    summary = evaluate(engine, PROBLEMS, strategy, folder, reuse=reuse)
    files = {name: (folder / f"{name}.jsonl").read_text() for name in ("predictions", "trees")}
    return summary, files, engine.generator.runtime.executor.sampled


@pytest.mark.parametrize("verifier", [None, Confidence(), Tapping(lambda node: 1 / len(node.text))])
@pytest.mark.parametrize(
    ("search", "budget"), [(BestOfN(), 37), (BestOfN(), 250), (BestOfN(3), 600), (EarlyStop(), 150)]
)
def test_a_smaller_search_is_replayed_to_the_same_results_and_cost(tmp_path, verifier, search, budget):
    run(tmp_path / "large", Strategy(BestOfN(), verifier, 600))
    small = Strategy(search, verifier, budget)
    fresh, fresh_files, _ = run(tmp_path / "fresh", small)
    reused, reused_files, sampled = run(tmp_path / "reused", small, [tmp_path / "large"])
    assert (sampled, reused.reused_problems, reused.latency_p50) == (0, 8, None)
    assert reused_files == fresh_files
    if isinstance(search, BestOfN):  # where no thread decides which searches are at their peaks together
        assert reused.peak_pages == fresh.peak_pages
    assert not (tmp_path / "reused/traces.jsonl").read_text()


@pytest.mark.parametrize("search", [Greedy(), Beam(), MCTS(), BestOfN()])
@pytest.mark.parametrize("budget", range(60, 66))
def test_what_was_not_recorded_is_sampled(tmp_path, search, budget):
    earlier = Strategy(BestOfN(), Tapping(lambda node: 1 / len(node.text)), budget)
    run(tmp_path / "earlier", earlier)
    later = replace(earlier, search=search, budget=budget + 1)
    _, expected, _ = run(tmp_path / "fresh", later)
    summary, files, sampled = run(tmp_path / "later", later, [tmp_path / "earlier"])
    assert files["trees"] == expected["trees"]
    assert sampled
    assert (summary.latency_p50 is None) == (summary.reused_problems > 0)


def test_a_replay_that_fails_makes_nothing_cheaper(tmp_path):
    verifier = load_verifier(save_trl(tmp_path / "prm"))
    for name, search in [("plain", BestOfN()), ("large", Adaptive())]:
        run(tmp_path / name, Strategy(search, verifier, 200))
    for search, all_reused in [(Adaptive(), True), (Beam(), False)]:
        strategy, folder = Strategy(search, verifier, 100), tmp_path / str(all_reused)
        fresh, _, _ = run(folder / "fresh", strategy)
        found, _, _ = run(folder / "later", strategy, [tmp_path / "plain", tmp_path / "large"])
        assert (found.reused_problems == len(PROBLEMS)) == all_reused
        assert (found.scored_tokens, found.flops) == (fresh.scored_tokens, fresh.flops)


def test_traces_time_each_step_inside_its_search(tmp_path):
    run(tmp_path, Strategy(BestOfN(2)))
    rows = [json.loads(line) for line in (tmp_path / "traces.jsonl").read_text().splitlines()]
    assert len(rows) == len(PROBLEMS)
    for row in rows:
        assert row["chosen"] in [node["path"] for node in row["nodes"]]
        assert all(row["started"] <= node["started"] < node["ended"] <= row["ended"] for node in row["nodes"])
