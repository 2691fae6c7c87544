import asyncio
import json
from dataclasses import replace
from datetime import date
from itertools import product
from pathlib import Path

import pytest
import torch
import transformers

from branchwise.engine import Adaptive, BestOfN, DeepConf, Engine, Greedy, InputError, Math, Prompt, Sampling, Strategy
from branchwise.engine.problem import Problem
from branchwise.engine.verifiers.labels.methods import Labelling, label_problem
from branchwise.engine.verifiers.labels.sampling import labelling_strategy
from branchwise.flows.config.checks import advice
from branchwise.flows.config.compose import compose_all
from branchwise.flows.config.settings import Settings
from support.arithmetic import math_strategy
from support.fakes import Rule, scripted_engine
from support.models import save_tiny, tiny_engine, tiny_model
from support.thinker import save_thinker

BOXED = Prompt.preset("boxed").final_step
THINKING = Prompt(max_step_tokens=12, max_steps=3, max_tokens=60, thinking=True)


def test_nothing_in_a_thought_is_an_answer_or_ends_the_solution():
    thought = "a\nb\n\\boxed{1}\nc\nd"
    text = f"<think>\n{thought}\n</think>\nSo \\boxed{{2}}\nmore"
    result = scripted_engine([text], final_step=BOXED, max_steps=2).solve("?", math_strategy(Greedy()))
    assert (result.answer, result.reasoning, result.stop) == ("2", thought, "answer")
    assert result.response == result.responses[0] == "So \\boxed{2}"


def test_an_unclosed_thought_has_no_response():
    result = scripted_engine(["<think>\\boxed{1}\n" + "a" * 200], final_step=BOXED).solve("?", math_strategy(Greedy()))
    assert (result.answer, result.response, result.finished) == (None, "", False)
    assert result.reasoning.startswith("\\boxed{1}")


def test_an_empty_box_does_not_end_a_solution():
    engine = scripted_engine(["Use \\boxed{}.\nOr \\boxed{ }.\n\\boxed{3}\n4"], final_step=BOXED)
    assert engine.solve("?", math_strategy(Greedy())).answer == "3"


def test_short_paragraphs_of_a_thought_are_joined_into_steps():
    engine = scripted_engine(["<think>a\nb\ncc\nd\ne</think>f\ng\n"], thought_step_tokens=10)
    steps = engine.solve("?", math_strategy(Greedy())).steps
    assert [step.text for step in steps] == ["<think>a\nb\n", "cc\nd\ne</think>f\n", "g\n"]


def test_the_end_of_the_text_inside_a_thought_closes_it():
    result = scripted_engine(["<think>a", "<think>a\n</think>\n\n7"]).solve("?", math_strategy(Greedy()))
    assert (result.reasoning, result.answer) == ("a", "7")


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return save_thinker(tmp_path_factory.mktemp("thinker"))


def paths(engine, strategy, question="Why?"):
    async def grow():
        async with engine.tree(question, strategy) as tree:
            await strategy.search(tree)
            ends = [node for node in tree.root.walk() if node.parent and not node.children and node.stop != "budget"]
            return [[token for step in end.lineage() for token in step.tokens] for end in ends]

    return asyncio.run(grow())


@pytest.mark.parametrize("budget", [0, 11, 12, 25])
def test_the_budget_closes_the_thought_and_the_model_goes_on_as_transformers_would(thinker, budget):
    engine = tiny_engine(thinker, prompt=replace(THINKING, thinking_budget=budget))
    (tokens,), closing = paths(engine, Strategy(Greedy())), engine.generator.tokenizer.encode("\n</think>\n\n")
    model, expected = transformers.AutoModelForCausalLM.from_pretrained(thinker), engine.encode("Why?")
    for position in range(len(tokens)):
        forced = closing[position - budget :] if position >= budget else []
        expected.append(forced[0] if forced else int(model(torch.tensor([expected])).logits[0, -1].argmax()))
    assert len(tokens) > budget + len(closing)
    assert tokens == expected[-len(tokens) :]


def test_forced_tokens_give_the_same_tree_however_the_runtime_feeds_them(thinker):
    prompt, found = replace(THINKING, thinking_budget=30, min_thinking=20), []
    for overlaps, speculate in [(False, False), (True, False), (False, True)]:
        engine = tiny_engine(thinker, prompt=prompt, speculate=speculate)
        engine.generator.runtime.executor.overlaps = overlaps
        hot = Sampling(3, None)
        found.append([paths(engine, Strategy(search, budget=1500, sampling=hot)) for search in (BestOfN(), Adaptive())])
    assert found == found[:1] * 3
    tokenizer = engine.generator.tokenizer
    (closer,) = tokenizer.encode("</think>")
    assert all(20 <= tokens.index(closer) <= 31 for tokens in found[0][0])
    assert any("Wait" in tokenizer.decode(tokens) for tokens in found[0][0])


def test_a_model_that_does_not_think_is_refused_and_one_with_a_switch_gets_it(tiny, tmp_path):
    with pytest.raises(InputError, match="does not think"):
        Engine.load(tiny, "thinking")
    on = tiny_engine(save_thinker(tmp_path, "switch"), prompt=THINKING)
    off = Engine(on.generator, replace(THINKING, thinking=False))
    assert [on.generator.tokenizer.decode(each.encode("a")).endswith("</think>") for each in (on, off)] == [False, True]


def test_labels_follow_the_reply_and_have_a_heads_input_for_each_step_of_the_thought(thinker):
    engine = scripted_engine(["<think>so 1\nor\n</think>2"])
    problem, strategy = Problem("1", "?", "2"), labelling_strategy(Sampling(), 0, Math())
    (row,) = asyncio.run(label_problem(engine, problem, Labelling(solutions=1), strategy))
    assert (len(row.steps), row.correct) == (3, True)
    engine = tiny_engine(thinker, prompt=replace(THINKING, thinking_budget=40))
    strategy = labelling_strategy(Sampling(), 0, Math(), (1,))
    (row,) = asyncio.run(label_problem(engine, problem, Labelling(solutions=1), strategy))
    assert len(row.encodings) == len(row.steps) > THINKING.max_steps


def test_a_verifier_prunes_a_chain_inside_its_thought():
    engine = scripted_engine([f"<think>a\n{word}\nb\nc\n</think>{len(word)}" for word in ("good", "bad")])
    result = engine.solve(
        "?", math_strategy(Adaptive(margin=9), Rule(lambda node: 0.1 if "bad" in node.response else 0.9))
    )
    assert {step.text for step in result.tree if step.pruned} == {"bad\n"}
    assert result.answer == "4"


def unsure_engine(solutions):
    """A chain is unsure from its first `?` on."""
    engine = scripted_engine(solutions)
    executor = engine.generator.runtime.executor

    def sample(states, keys, samplings, sample=executor.sample):
        tokens, *_ = sample(states, keys, samplings)()
        return lambda: (tokens, [-2.0 if ord("?") in state else -0.1 for state in states], ())

    executor.sample = sample
    return engine


def test_deepconf_lets_confident_chains_outvote_and_stops_the_others_midway():
    engine = unsure_engine([f"aaa\n{word}\nbbb\nbbb\n{n}" for word, n in [("aaa", 1), ("?xx", 2), ("?yy", 2)]])
    assert engine.solve("q", math_strategy(BestOfN(), None, 600)).answer == "2"
    settled = engine.solve("q", math_strategy(DeepConf(12, keep=0.1, window=4), None, 600))
    assert (settled.answer, settled.usage.generated_tokens) == ("1", 12 * 18)

    engine = unsure_engine([f"aaa\n{word}\nbbb\n{n}" for word, n in product(["aaa", "?xx"], range(9))])
    later = [
        step for step in engine.solve("q", math_strategy(DeepConf(8, 0.1, 4), None, 400)).tree if step.path[0] >= 8
    ]
    stopped = {step.path[0] for step in later if "?" in step.text and step.stop != "budget"}
    assert stopped
    assert all(step.pruned and len(step.path) <= 2 for step in later if step.path[0] in stopped)


def test_sampling_comes_from_the_generation_config_unless_it_is_given(tmp_path):
    Path(save_tiny(tmp_path), "generation_config.json").write_text(json.dumps({"temperature": 0.6, "top_p": 0.95}))

    def settings(*overrides):
        return Settings.parse(compose_all([f"model.name={tmp_path}", *overrides])[0])

    assert settings().sampling == Sampling()
    assert settings("sampling=model").sampling == settings("prompt=thinking").sampling == Sampling(0.6, 40, 0.95)
    assert settings("prompt=thinking", "sampling.top_p=0.5").sampling == Sampling(0.6, 40, 0.5)
    assert not advice(settings("prompt=thinking"))
    assert "leave no answer" in advice(settings("prompt=thinking", "budget=1000"))[0]
    for override in ("prompt.template_args={today: 2026-01-31}", "+prompt.template_args.today=2026-01-31"):
        assert settings(override).prompt.template_args == {"today": "2026-01-31"}


@pytest.mark.parametrize("template", ["opens", "switch"])
def test_a_json_schema_binds_the_reply_and_not_the_thought(tmp_path, template):
    prompt = replace(THINKING, thinking_budget=9, json_schema={"enum": ["yes", "no"]})
    result = tiny_engine(save_thinker(tmp_path, template), prompt=prompt).solve(
        "?", math_strategy(BestOfN(8), budget=999)
    )
    assert (set(result.responses), bool(result.reasoning)) == ({'"yes"', '"no"'}, True)


@pytest.mark.model
def test_smollm3s_own_template_gives_the_greedy_text_of_transformers_with_and_without_a_thought(tmp_path):
    """The tokenizer and the template are the real ones, and the weights are tiny."""
    hf, question = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM3-3B"), "What is 3 times 4?"
    model = tiny_model("smollm3", no_rope_layers=[1, 0], vocab_size=len(hf), eos_token_id=hf.eos_token_id)
    for part in (hf, model):
        part.save_pretrained(tmp_path)
    generator, texts = tiny_engine(str(tmp_path), dtype="float32").generator, set()
    for thinking in (True, False):
        arguments = {"thinking": thinking, "max_tokens": 12, "cue": False, "template_args": {"today": date.today()}}
        engine = Engine(generator, replace(Prompt.preset("thinking"), **arguments))
        turns = [{"role": "user", "content": question}]
        prompt = hf.apply_chat_template(turns, add_generation_prompt=True, enable_thinking=thinking)["input_ids"]
        assert list(engine.encode(question)) == prompt
        (ours,) = paths(engine, Strategy(Greedy()), question)
        theirs = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12)[0, len(prompt) :]
        assert list(ours) == theirs.tolist()
        texts.add(tuple(ours))
    assert len(texts) == 2
