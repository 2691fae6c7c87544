import asyncio
from dataclasses import replace

import pytest

from branchwise.engine import BestOfN, Greedy, InputError, Prompt, Stop, Strategy, TooLongError
from branchwise.engine.search.runtime_policy import handle_of
from support.arithmetic import math_strategy
from support.fakes import scripted_engine
from support.models import tiny_engine


@pytest.mark.parametrize(
    ("text", "limits", "steps", "stop"),
    [
        ("a\nb 4", {}, ["a\n", "b 4"], Stop.END_OF_TEXT),
        ("a\nb 4\n", {}, ["a\n", "b 4\n"], Stop.END_OF_TEXT),
        ("\n\na\n\n\nb 4", {}, ["\n\na\n", "\n\nb 4"], Stop.END_OF_TEXT),
        ("a\nb\n\nc 4", {"step_separator": "\n\n"}, ["a\nb\n\n", "c 4"], Stop.END_OF_TEXT),
        ("a\nSo 4\nand on", {"final_step": r"So \d"}, ["a\n", "So 4\n"], Stop.ANSWER),
        ("x" * 99, {"max_step_tokens": 4, "max_steps": 2}, ["xxxx", "xxxx"], Stop.DEPTH_LIMIT),
        ("x" * 99, {"max_step_tokens": 4, "max_tokens": 6}, ["xxxx", "xx"], Stop.LENGTH_LIMIT),
        ("a\n\u00a0\nb 4", {}, ["a\n", "b 4"], Stop.END_OF_TEXT),
        ("", {}, [], Stop.EMPTY),
        ("\n" * 99, {}, [], Stop.EMPTY),
    ],
)
def test_each_way_to_end_has_a_name_and_no_step_is_empty(text, limits, steps, stop):
    result = scripted_engine([text], **limits).solve("?", math_strategy(Greedy()))
    assert ([step.text for step in result.steps], result.stop) == (steps, stop)
    assert result.answer == ("4" if stop.finished else None)


def test_a_character_cut_by_the_step_limit_is_whole_in_the_response():
    assert scripted_engine(["ππ 4"], max_step_tokens=3).solve("?", math_strategy(Greedy())).response == "ππ 4"


def test_a_childs_ids_extend_its_parents_when_the_separator_is_fused_and_the_template_trims(tiny):
    engine = tiny_engine(tiny, speculate=False)  # the script below ignores the keys
    tokenizer = engine.generator.tokenizer
    written = [*tokenizer.encode("a "), *tokenizer.encode(".\n"), *tokenizer.encode("b\nT"), *tokenizer.encode("c")]
    assert len(written) == 6  # ".\n" and "\nT" are one token each
    script = iter([*written, tokenizer.hf.eos_token_id])
    engine.generator.runtime.executor.sample = lambda states, *_: (
        lambda: ([next(script) for _ in states], [0.0] * len(states), [()] * len(states))
    )

    async def grow():
        async with engine.tree("Why? \n", Strategy(Greedy())) as tree:
            return (await tree.rollout(tree.root)).lineage()

    nodes = asyncio.run(grow())
    assert [node.text for node in nodes] == ["a .\n", "b\nT", "c"]
    for node in nodes:
        assert list(handle_of(node).branch.tokens) == [*handle_of(node.parent).branch.tokens, *node.tokens]


def test_the_context_ends_a_solution_and_refuses_a_longer_question():
    engine = scripted_engine(["x" * 99], context=20)
    assert engine.solve("?" * 9, Strategy(BestOfN(1))).usage.generated_tokens == 10
    with pytest.raises(TooLongError, match="context of 20"):
        engine.solve("?" * 19, Strategy(Greedy()))


@pytest.mark.parametrize("change", [{"step_separator": ""}, {"final_step": "("}, {"max_steps": 0}])
def test_a_prompt_that_cannot_work_is_refused(change):
    with pytest.raises(InputError, match=f"prompt.{next(iter(change))}"):
        replace(Prompt.preset("boxed"), **change)


def test_a_prompt_with_no_tokens_is_refused_and_not_replaced_by_the_template():
    with pytest.raises(InputError, match="no text that the tokenizer knows"):
        scripted_engine(["so 1"]).tree("\x04", Strategy(Greedy()), [])
