import asyncio

import pytest
import torch
import transformers

from branchwise.engine import BestOfN, Greedy, Prompt, Strategy
from branchwise.engine.search.logit_options import LogitOptions
from branchwise.engine.search.run import search
from support.models import tiny_engine

PROMPT = Prompt(max_step_tokens=7, max_tokens=24, ignore_eos=True)


def adjusted(engine, strategy, options):
    tree = engine.tree("abab", strategy)
    tree.policy.adjust(options)
    return tree


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("penalties", [(0, 0, 1), (-0.02, 0, 1), (0, -0.5, 1), (0, 0, 1.5), (0.3, -1, 0.8)])
def test_tokens_and_logprobs_are_those_of_transformers_under_the_published_formulas(tiny, penalties, overlaps):
    engine, (frequency, presence, repetition) = tiny_engine(tiny, prompt=PROMPT), penalties
    engine.generator.runtime.executor.overlaps = overlaps
    asyncio.run(search(tree := adjusted(engine, Strategy(Greedy(), None), LogitOptions(*penalties, top_logprobs=3))))
    drawn = [each for node in tree.root.walk() for each in node.logprobs]
    assert len(drawn) == 24

    prompt, tokens = engine.encode("abab"), [each.token for each in drawn]
    ids = torch.tensor([prompt + tokens])
    logits = transformers.AutoModelForCausalLM.from_pretrained(tiny)(ids).logits.detach()
    for at, (token, logprob, likeliest) in enumerate(drawn, len(prompt)):
        row = transformers.RepetitionPenaltyLogitsProcessor(float(repetition))(ids[:, :at], logits[:, at - 1])[0]
        counts = ids[0, len(prompt) : at].bincount(minlength=len(row))
        best = (row - frequency * counts - presence * (counts > 0)).log_softmax(-1).topk(3)
        assert [token, *(each for each, _ in likeliest[1:])] == best.indices.tolist()
        assert [logprob, *(each for _, each in likeliest[1:])] == pytest.approx(best.values.tolist(), abs=1e-3)


def test_logprobs_change_no_tree_and_penalties_no_other_search_in_the_batch(tiny):
    engine, strategy = tiny_engine(tiny, prompt=PROMPT), Strategy(BestOfN(3), None)

    async def together():
        trees = (adjusted(engine, strategy, each) for each in (LogitOptions(2, 2, 2), LogitOptions(top_logprobs=2)))
        return await asyncio.gather(*map(search, trees), engine.search("abab", strategy))

    penalized, reported, plain = asyncio.run(together())
    assert reported.tree == plain.tree == engine.solve("abab", strategy).tree != penalized.tree
