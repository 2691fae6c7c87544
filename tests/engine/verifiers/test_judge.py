import asyncio

import pytest
import torch

from branchwise.engine import Beam, BestOfN, Judge, Product, Strategy, Verifier
from branchwise.engine.verifiers.offline import score_steps
from support.fakes import scripted_engine
from support.models import tiny_engine, tiny_model


def test_the_score_is_the_models_own_odds_of_yes_and_its_tokens_are_counted(tiny):
    engine, asked = tiny_engine(tiny), []
    tokenizer, judge = engine.generator.tokenizer, Judge(criteria="polite")
    plain = engine.solve("Why?", Strategy(Beam(1, 2), budget=30))
    encode = tokenizer.encode_chat
    tokenizer.encode_chat = lambda messages, *rest: asked.append(messages) or encode(messages, *rest)
    result = engine.solve("Why?", Strategy(Beam(1, 2), judge, 30))
    assert "so far polite?" in asked[1][0]["content"]
    logits = tiny_model()(torch.tensor([encode(asked[1])])).logits[0, -1]
    yes, no = (logits[tokenizer.encode(letters)].logsumexp(0) for letters in ("Yy", "Nn"))
    assert pytest.approx(torch.sigmoid(yes - no).item(), abs=1e-4) in [step.score for step in result.tree]
    assert result.usage.scored_tokens > 100
    assert result.usage.flops > plain.usage.flops
    assert engine.generator.runtime.idle


@pytest.mark.model
def test_a_real_model_judges_without_training(smol):
    judge = Judge(smol.generator)
    replies = ["Paris is the capital of France.", "Bananas are blue, zzz."]
    good, bad = (
        asyncio.run(score_steps(judge, None, "What is the capital of France?", [each])).score for each in replies
    )
    assert 0 < bad < good < 1


class Steps(Verifier):
    aggregation = "min"

    async def score(self, node):
        return {"a": 0.5, "b": 0.8}.get(node.text.strip())


class Whole(Verifier):
    scores_steps = False

    async def score(self, node):
        return 0.4 if node.finished else None


def test_a_product_multiplies_each_factors_own_score_of_the_path():
    result = scripted_engine(["a\nb\nc"]).solve("?", Strategy(BestOfN(1), Product(Steps(), Whole())))
    assert [step.score for step in result.steps] == [0.5, 0.5, pytest.approx(0.2)]
