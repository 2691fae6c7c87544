import json

import pytest

from branchwise.engine import Adaptive, BestOfN, Cue, EarlyStop, Engine, Greedy, Label, Math, Prompt, Strategy
from branchwise.engine.concurrency import run_sync
from branchwise.engine.search.replay import Replay, record, shadow
from branchwise.engine.search.run import search
from support.fakes import END, TURN, Rule, scripted_engine


class Asking(Math):
    def cue(self, response):
        return None if "answer is" in response else Cue()


def cued_engine(answers, **prompt):
    """Its model writes one of the keys, and after the cue that key's value."""
    engine = scripted_engine(list(answers), cue=True, **prompt)
    executor = engine.generator.runtime.executor
    free = executor.choose

    def choose(state, key):
        reply, cue, said = bytes(state[state.index(TURN) + 1 :]).partition(b"\nThe answer is")
        return [*answers[reply.decode()].encode(), END][len(said)] if cue else free(state, key)

    executor.choose = choose
    return engine


@pytest.mark.parametrize("overlaps", [False, True])
def test_the_cue_draws_the_answer_and_stays_out_of_the_reply(overlaps):
    engine = cued_engine({"She pays $64 for 16 glasses": " 64. Or so", "64 it is": " 64"}, max_step_tokens=40)
    runtime = engine.generator.runtime
    runtime.executor.overlaps = overlaps
    result = engine.solve("?", Strategy(BestOfN(6), budget=999, task=Asking()))
    assert (result.answer, result.solutions) == ("64", 6)
    assert set(result.responses) == {"She pays $64 for 16 glasses", "64 it is"}
    assert {step.cue for step in result.tree} == {"The answer is 64.", "The answer is 64"}
    assert result.usage.generated_tokens == sum(step.tokens + step.cue_tokens for step in result.tree)
    assert result.usage.recomputed_tokens == 0
    assert runtime.idle


@pytest.mark.parametrize("budget", range(5, 30))
def test_the_cue_keeps_to_the_budget_and_half_an_answer_is_none(budget):
    result = cued_engine({"so it": " 1234"}).solve("?", Strategy(Greedy(), budget=budget, task=Asking()))
    assert result.usage.generated_tokens == min(budget, 26)
    assert result.tree[-1].cue == ("The answer is 1234" if budget >= 26 else "")


def test_a_solution_that_announces_its_answer_costs_no_more():
    result = cued_engine({"The answer is 5": "!"}).solve("?", Strategy(Greedy(), task=Asking()))
    assert (result.answer, result.usage.generated_tokens) == ("5", 16)


def test_a_replay_repeats_the_cue():
    engine, strategy = cued_engine({"a 1 b 2": " 1.", "c 3 d 4": " 3."}), Strategy(BestOfN(4), task=Asking())
    first = run_sync(search(tree := engine.tree("?", strategy)))
    again = Replay(record(tree), shadow(engine.generator.model), engine.prompt, strategy, "?", engine.encode("?"))
    assert run_sync(search(again)).tree == first.tree


@pytest.mark.parametrize("algorithm", [Adaptive(), EarlyStop()])
def test_a_question_with_no_short_answer_gets_the_best_scored_reply_and_stops(algorithm):
    engine = cued_engine({"I am sorry to hear that": "", "We will refund you at once": ""}, max_step_tokens=40)
    strategy = Strategy(algorithm, Rule(lambda node: 0.9 if "refund" in node.text else 0.6), budget=5000, seed=2)
    result = engine.solve("I was charged twice for my camera", strategy)
    assert (result.answer, result.response, len(result.responses)) == (None, "We will refund you at once", 3)


def test_json_votes_by_its_value():
    same = ['{"name": "Al", "age": 34}', '{"age":34.0,"name":"Al"}', '{ "age": 34, "name": "Al" }']
    engine = scripted_engine([*same, '{"name": "Bo", "age": 34}'], max_step_tokens=40)
    strategy = Strategy(BestOfN(12), Rule(lambda node: 0.9 if "Bo" in node.text else 0.8), budget=999)
    result = engine.solve("Who?", strategy)
    assert any("Bo" in each for each in result.responses)
    assert json.loads(result.answer) == {"name": "Al", "age": 34}


def test_a_real_model_answers_with_no_settings(smol):
    result = Engine(smol.generator).solve("What is the capital of France?", Strategy(Adaptive()))
    assert "Paris" in result.answer
    assert "answer is" not in result.response
    assert result.usage.generated_tokens < 1000


def test_a_grammar_holds_a_real_model_to_the_labels(smol):
    prompt, labels = Prompt(instruction="Say hello.", max_steps=40), ("zebra_crossing", "quartz")
    result = Engine(smol.generator, prompt).solve("Good day.", Strategy(Greedy(), task=Label(labels)))
    assert result.answer in labels
    assert result.answer not in result.response


@pytest.mark.parametrize(
    ("said", "stated"), [(" Dr. Seuss.", " Dr. Seuss."), (" Oslo. " + "x" * 40, " Oslo."), (" " + "x" * 40, None)]
)
def test_a_cued_answer_outlasts_an_abbreviation_and_is_cut_where_it_runs_on(said, stated):
    result = cued_engine({"so": said}).solve("?", Strategy(Greedy(), task=Asking()))
    assert result.tree[-1].cue == (f"The answer is{stated}" if stated else "")
