"""A generator with only a chat API, against mocks. `tests/flows/test_llama_server.py` has a real one."""

import json
import math
from dataclasses import replace

import pytest

from branchwise.engine import (
    MCTS,
    Adaptive,
    Beam,
    BestOfN,
    DeepConf,
    EarlyStop,
    Engine,
    Greedy,
    InputError,
    Judge,
    Math,
    ModelConfig,
    Prompt,
    Strategy,
    TooLongError,
    load_verifier,
)
from branchwise.engine.calls import Call, Conversation, split_calls
from branchwise.engine.errors import WorkerError
from branchwise.engine.search.forecast import History
from branchwise.engine.tasks.calls import Calls
from branchwise.engine.verifiers.head import Tap
from branchwise.flows.cli import main
from support.mock_server import mock_server
from support.reward_models import save_trl

NAME = "nobody/has-this-model"
PROMPT = Prompt(max_tokens=80, cue=False)
DIALECTS = "vllm", "llamacpp", "hosted"


def serve(solutions, dialect="vllm", **options):
    return mock_server(None, NAME, solutions, dialect, **options)


def connect(mock, prompt=PROMPT, name=NAME, **options):
    return Engine.load(ModelConfig(name, url=mock.url, api="chat", **options), prompt)


def last_turn(body):
    return body["messages"][-1]["content"]


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("search", [Adaptive(), BestOfN(), EarlyStop()])
def test_whole_solutions_are_seeded_vote_and_keep_to_the_budget(dialect, search):
    with serve(["a\nAnswer: 1", "bb\ncc\nAnswer: 1", "d\nAnswer: 1", "Answer: 2"], dialect) as mock:
        engine = connect(mock)
        first, again = (engine.solve("Why?", Strategy(search, None, 100)) for _ in range(2))
    assert (first.tree, first.answer) == (again.tree, "1")
    assert {len(step.path) for step in first.tree} == {1}
    assert first.usage.generated_tokens == sum(step.tokens for step in first.tree) <= 100
    assert (first.usage.prompt_tokens, first.usage.flops) == (4, None)


@pytest.mark.parametrize("budget", [40, 47])
def test_solutions_past_the_budget_are_cut_as_if_each_had_waited_its_turn(budget):
    async def one_by_one(tree):
        while tree.remaining:
            await tree.rollout(tree.root)

    with serve(["a\nAnswer: 1", "bbbbbbb\nccccc\nAnswer: 2", "d\ne\nf\nAnswer: 3"]) as mock:
        engine = connect(mock, replace(PROMPT, max_tokens=25))
        engine.history = History(length=1, rollouts=64, credit=0.5)
        found, expected = (engine.solve("?", Strategy(each, budget=budget)) for each in (BestOfN(8), one_by_one))
    assert found.tree == expected.tree
    assert found.usage.generated_tokens == budget


def test_confidence_is_the_mean_of_the_servers_log_probabilities():
    with serve(["Answer: 1"]) as mock:
        assert connect(mock).solve("?", Strategy(DeepConf(warmup=2), budget=20)).score == pytest.approx(math.exp(-0.5))


def test_a_judge_weighs_yes_against_no_or_reads_the_verdict():
    def write(body):
        if "Review" not in last_turn(body):
            return ["Answer: 1", "Answer: 2"]
        return [{"thought": "No idea.", "content": "Yes." if "Answer: 2" in last_turn(body) else "No."}]

    with serve(["Answer: 1"]) as mock:
        result = connect(mock).solve("?", Strategy(Greedy(), Judge()))
    assert (result.score, result.usage.scored_tokens) == (pytest.approx(0.75), len(last_turn(mock.bodies[-1])))
    with serve(write, "hosted") as mock:
        result = connect(mock).solve("?", Strategy(BestOfN(6), Judge(), 500, vote="best"))
    assert {(step.text, step.score) for step in result.tree} == {("Answer: 1", 0), ("Answer: 2", 1)}


@pytest.mark.parametrize(
    "solution",
    [{"thought": "Not 3.", "content": "Answer: 4"}, "<think>Not 3.</think>Answer: 4", "Not 3.</think>Answer: 4"],
)
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_thought_is_kept_apart_from_the_reply(solution, dialect):
    with serve([solution], dialect) as mock:
        engine = connect(mock, replace(PROMPT, thinking=True, thinking_budget=40))
        whole, cut = (engine.solve("?", Strategy(Greedy(), None, budget)) for budget in (80, 5))
    assert (whole.reasoning, whole.response, whole.answer) == ("Not 3.", "Answer: 4", "4")
    assert (cut.stop, cut.answer) == ("budget", None)
    assert ("chat_template_kwargs" in mock.bodies[-1]) == (dialect != "hosted")


@pytest.mark.parametrize("stated", ["64", "The answer is 64", "Well. The answer is 64\nBecause"])
def test_the_cue_is_a_further_turn(stated):
    with serve(lambda body: [stated if "State only" in last_turn(body) else "$64 for 16"]) as mock:
        result = connect(mock, replace(PROMPT, cue=True)).solve("?", Strategy(Greedy(), task=Math()))
    assert (result.response, result.answer, result.tree[0].cue) == ("$64 for 16", "64", "The answer is 64")


@pytest.mark.parametrize(
    ("change", "stop"), [({"stop": ("\nOr",)}, "stop_string"), ({"final_step": "Answer"}, "answer")]
)
def test_a_reply_that_runs_on_is_cut(change, stop):
    with serve(["a\nAnswer: 1\nOr 2" + "!" * 99], "hosted") as mock:
        result = connect(mock, replace(PROMPT, **change)).solve("?", Strategy(Greedy(), None))
    assert (result.response, result.stop) == ("a\nAnswer: 1", stop)


@pytest.mark.parametrize("dialect", [*DIALECTS, "sglang"])
def test_a_limit_is_fitted_to_the_context_and_a_question_past_it_is_too_long(dialect):
    with serve(["Answer: 1"], dialect) as mock:
        engine = connect(mock, replace(PROMPT, max_tokens=2048))
        assert engine.solve("?" * 400, Strategy(Greedy(), None)).answer == "1"
        with pytest.raises(TooLongError):
            engine.solve("?" * 600, Strategy(Greedy(), None))


def test_what_needs_steps_or_tokens_is_refused_by_name_before_any_work(tmp_path):
    with serve(["1"], "hosted") as mock:
        with pytest.raises(InputError, match="does not serve other"):
            connect(mock, name="other")
        engine, requests = connect(mock), len(mock.bodies)
        refused = {
            "Beam needs a solution's single steps": Strategy(Beam(), Judge()),
            "MCTS needs": Strategy(MCTS(), Judge()),
            "verifier=prm needs": Strategy(BestOfN(), load_verifier(save_trl(tmp_path))),
            "head needs": Strategy(Greedy(), Tap((1,))),
            "verifier=confidence needs": Strategy(Greedy()),
        }
        for message, strategy in refused.items():
            with pytest.raises(InputError, match=message):
                engine.check(["?"], strategy)
        with pytest.raises(InputError, match="min_thinking needs"):
            Engine(engine.generator, replace(PROMPT, min_thinking=3))
        with pytest.raises(InputError, match="no chat template needs"):
            engine.encode("?", raw=True)
        assert len(mock.bodies) == requests


def test_keys_retries_and_a_swapped_model_are_handled_as_for_completions(monkeypatch):
    with serve(["Answer: 1"], key="secret") as mock:
        with pytest.raises(InputError, match="needs a key"):
            connect(mock)
        monkeypatch.setenv("BRANCHWISE_MODEL_API_KEY", "secret")
        engine, mock.failures = connect(mock, retry_seconds=30), 1
        assert engine.solve("?", Strategy(Greedy())).answer == "1"
        mock.failures, mock.retry_after = 1, "3600"
        with pytest.raises(WorkerError, match=r"\[key\].*asks for a wait"):
            engine.solve("?", Strategy(Greedy()))
        mock.dialect, mock.name = "llamacpp", "swapped"
        with pytest.raises(InputError, match="to swapped"):
            engine.solve("?", Strategy(Greedy()))


def test_a_schema_is_passed_on_and_a_server_that_ignores_it_is_refused():
    with serve(['{"n": 1}']) as mock:
        engine = connect(mock, replace(PROMPT, json_schema={"type": "object"}))
        assert json.loads(engine.solve("?", Strategy(Greedy())).response) == {"n": 1}
        assert mock.bodies[-1]["response_format"]["json_schema"]["schema"] == {"type": "object"}
        mock.solutions = ["One."]
        with pytest.raises(InputError, match="does not hold replies to a JSON schema"):
            engine.solve("?", Strategy(Greedy()))


def test_calls_vote_and_those_that_the_request_does_not_allow_do_not():
    def calling(name, arguments):
        return {"tool_calls": [{"id": "x", "type": "function", "function": {"name": name, "arguments": arguments}}]}

    solutions = [calling("add", '{"a": 1}'), calling("add", "{"), calling("other", "{}"), "No call."]
    question = Conversation.of([{"role": "user", "content": "?"}], [{"name": "add"}], "required").dumps()
    with serve(solutions) as mock:
        engine = connect(mock, replace(PROMPT, calls=True, stop=("}",)))
        result = engine.solve(question, Strategy(BestOfN(12), task=Calls()))
        assert {split_calls(reply)[1] == [Call("add", {"a": 1})] for reply in result.responses} == {True}
        assert 0 < result.solutions < len(result.tree)
        assert (mock.bodies[-1]["tool_choice"], mock.bodies[-1].get("stop")) == ("required", None)
        mock.drops_tools = True
        with pytest.raises(InputError, match="does not show it the tools"):
            connect(mock, replace(PROMPT, calls=True)).solve(question, Strategy(Greedy(), task=Calls()))


def test_the_default_search_and_the_thinking_preset_read_no_file(capsys):
    with serve([{"thought": "Hm.", "content": "The answer is 4."}], max_model_len=32768) as mock:
        main(["solve", "2 + 2?", f"model.name={NAME}", f"model.url={mock.url}", "model.api=chat", "prompt=thinking"])
    assert "Answer: 4" in capsys.readouterr().out


def test_a_cascade_goes_from_an_outcome_model_to_a_second_stage(tmp_path, capsys):
    stages = {
        "cheap": {"overrides": ["search=greedy", "verifier=orm", f"verifier.uri={save_trl(tmp_path)}"], "threshold": 1},
        "dear": {"overrides": ["search=best_of_n", "search.n=2"]},
    }
    (tmp_path / "cascade").mkdir()
    (tmp_path / "cascade/mine.yaml").write_text(json.dumps({"stages": stages}))
    with serve(["The answer is 4."], "llamacpp", max_model_len=4096) as mock:
        model = f"model.name={NAME}", f"model.url={mock.url}", "model.api=chat"
        main(["solve", "2 + 2?", "--config-dir", str(tmp_path), "cascade=mine", *model])
    output = capsys.readouterr().out
    assert "Stage: dear" in output
    assert "51 generated" in output
    assert " 0 scored" not in output


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_server_that_takes_no_small_limit_gets_to_the_end_of_the_budget_and_judges(dialect):
    with serve(["Yes\nAnswer: 1"], dialect, lowest_limit=16) as mock:
        result = connect(mock).solve("?", Strategy(BestOfN(8), Judge(), budget=33))
    assert (result.answer, result.usage.generated_tokens) == ("1", 33)
