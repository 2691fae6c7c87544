import asyncio
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch

from branchwise.engine import BestOfN, Greedy, InputError, Math, Sampling, Strategy, load_verifier
from branchwise.engine.problem import Problem, family
from branchwise.engine.search.runtime_policy import handle_of
from branchwise.engine.verifiers.card import Card
from branchwise.engine.verifiers.gate import judge
from branchwise.engine.verifiers.head import Head, Linear, Tap, encode
from branchwise.engine.verifiers.head_training import cross_fit
from branchwise.engine.verifiers.labels.labelled import Labelled
from branchwise.engine.verifiers.labels.methods import Labelling, label_problem
from branchwise.engine.verifiers.labels.sampling import labelling_strategy
from branchwise.engine.verifiers.metrics import measure
from branchwise.engine.verifiers.offline import score_solutions
from support.labels import learnable, shuffled
from support.models import save_tiny, tiny_engine, tiny_model


def card_for(engine, rows=(), layers=(1,)):
    families, generator = tuple(sorted({family(row.question) for row in rows})), engine.generator
    return Card("head", "step", "\n", families, None, generator.name, generator.fingerprint, layers)


def judged(engine, rows):
    head, gate = cross_fit(lambda: iter(rows), card_for(engine, rows), engine).head, learnable(30, seed=1, start=100)
    return head, measure(gate, score_solutions(head, engine, gate), Math())


def test_the_encoding_is_the_mean_of_transformers_hidden_states_even_after_eviction(tiny):
    engine = tiny_engine(tiny, pages=3, batch_tokens=5)

    async def grow():
        async with engine.tree("Why?", Strategy(BestOfN(), Tap((1,)))) as tree:
            ends = await asyncio.gather(*(tree.rollout(tree.root) for _ in range(4)))
            assert tree.policy.usage.recomputed
            return [(end.parent, len(handle_of(tree.root).branch.tokens)) for end in ends]

    for node, prompt in asyncio.run(grow()):
        hidden = tiny_model()(torch.tensor([handle_of(node).branch.tokens]), output_hidden_states=True).hidden_states[1]
        means = [hidden[0, start:].mean(0).detach() for start in (prompt, -node.pooled)]
        np.testing.assert_allclose(encode(node), np.stack(means), atol=1e-4)


def test_a_head_learns_is_calibrated_and_survives_saving(tiny, tmp_path):
    engine = tiny_engine(tiny)
    head, report = judged(engine, learnable())
    assert report.metrics["auroc_within"] > 0.95
    assert report.metrics["calibration_error"] < 0.1
    assert judge(report, None).passed
    head.save(tmp_path / "head")
    rows = learnable(2)
    assert score_solutions(load_verifier(tmp_path / "head"), engine, rows) == score_solutions(head, engine, rows)


def test_a_training_problem_is_scored_by_a_head_that_never_saw_it(tiny):
    engine, rows = tiny_engine(tiny), learnable(12)
    asked = rows[0].question
    swapped = [replace(row, steps=row.steps[::-1]) if row.question == asked else row for row in rows]
    first, second = (cross_fit(side.__iter__, card_for(engine, rows), engine) for side in (rows, swapped))

    def direction(head):
        return head.step.weight / np.linalg.norm(head.step.weight)

    assert direction(first.without(asked)) == pytest.approx(direction(second.without(asked)), abs=1e-4)
    assert direction(first.head) != pytest.approx(direction(second.head), abs=1e-4)
    assert first.without("Something new?") is first.head


def test_unlabelled_steps_do_not_count_in_the_fit(tiny):
    engine, rows = tiny_engine(tiny), learnable(12)
    padded = [replace(row, steps=(*row.steps, "zz"), labels=(*row.labels, None)) for row in rows]
    other = [replace(row, steps=(*row.steps[:-1], "aaaa")) for row in padded]
    first, second = (cross_fit(side.__iter__, card_for(engine, rows), engine).head for side in (padded, other))
    np.testing.assert_allclose(first.step.weight, second.step.weight, atol=1e-5)


def test_step_labels_give_a_head_that_blames_the_step_and_votes_by_the_outcome(tiny, tmp_path):
    engine, random = tiny_engine(tiny), Random(0)

    def solution(number):
        """A slip is a wrong step wherever it stands, and only the last step decides the outcome."""
        slip, right = random.random() < 0.5, random.random() < 0.5
        steps = "start", "zzzz" if slip else "aaaa", "mmmm" if right else "kkkk"
        return Labelled(f"Why {'ab' * number}?", steps, (True, not slip, None if slip else True), correct=right)

    rows = [solution(number) for number in range(12) for _ in range(8)]
    cross_fit(rows.__iter__, card_for(engine, rows), engine).head.save(tmp_path / "head")
    for row, scored in zip(rows, score_solutions(load_verifier(tmp_path / "head"), engine, rows), strict=True):
        assert [score > 0.5 for score in scored.step_scores[:2]] == list(row.labels[:2])
        assert (scored.score > 0.5) == row.correct


def test_value_labels_give_one_output(tiny, tmp_path):
    engine, rows = tiny_engine(tiny), [replace(row, kind="value") for row in learnable(12)]
    cross_fit(rows.__iter__, replace(card_for(engine, rows), label_kind="value"), engine).head.save(tmp_path / "head")
    head = load_verifier(tmp_path / "head")
    assert (head.card.outputs, head.step) == (1, None)


def test_labels_that_were_stored_with_the_solutions_mean_alone_are_read_again(tiny):
    engine, rows = tiny_engine(tiny), [replace(row, kind="value") for row in learnable(12)]
    stored = [replace(row, encodings=np.ones((len(row.steps), 64), np.float32)) for row in rows]
    card = replace(card_for(engine, rows), label_kind="value")
    first, second = (cross_fit(side.__iter__, card, engine).head for side in (rows, stored))
    np.testing.assert_allclose(first.path.weight, second.path.weight, atol=1e-4)


def test_a_head_from_shuffled_labels_does_not_replace_the_champion(tiny):
    engine = tiny_engine(tiny)
    assert not judge(judged(engine, shuffled(learnable()))[1], judged(engine, learnable())[1]).passed


def test_a_head_refuses_another_generator(tiny, tmp_path):
    head = Head(card_for(tiny_engine(tiny)), Linear(np.zeros(64, np.float32), 0.0))
    with pytest.raises(InputError, match="trained on the generator"):
        tiny_engine(save_tiny(tmp_path, seed=1)).solve("Why?", Strategy(Greedy(), head))


@pytest.mark.model
def test_training_search_and_the_gate_see_the_same_scores_on_a_real_model(smol):
    problem = Problem("0", "Ann has 3 pears and buys 4 more. How many pears has she?", "7")
    weight = np.random.default_rng(0).normal(size=2 * 576).astype(np.float32) / 300
    head, sampling = Head(card_for(smol, layers=(21,)), Linear(weight, 0.0)), Sampling(temperature=0)
    (row,) = asyncio.run(
        label_problem(smol, problem, Labelling(solutions=1), labelling_strategy(sampling, 0, Math(), (21,)))
    )
    in_training = 1 / (1 + np.exp(-row.encodings.reshape(len(row.steps), -1) @ weight))
    in_search = [step.score for step in smol.solve(problem.question, Strategy(Greedy(), head)).steps]
    assert np.ptp(in_training) > 0.01
    assert in_search == pytest.approx(in_training, abs=1e-4)
    assert score_solutions(head, smol, [row])[0].step_scores == pytest.approx(in_training, abs=1e-4)
