"""An outside generator, against mocks of each dialect. `tests/flows/test_llama_server.py` has a real one."""

import json
from dataclasses import replace

import pytest
import transformers

from branchwise.engine import BestOfN, DeepConf, Engine, Greedy, InputError, Judge, ModelConfig, Prompt, Strategy
from branchwise.engine.errors import WorkerError
from branchwise.engine.models.tokenizer import Tokenizer
from branchwise.engine.remote.replies import Reply
from branchwise.engine.search import algorithms
from branchwise.engine.verifiers.head import Tap
from branchwise.flows.cli import main
from support.fakes import Rule
from support.mock_server import DIALECTS, mock_server
from support.thinker import thinking_tokenizer
from support.waiting import free_port

PROMPT = Prompt(max_step_tokens=12, max_tokens=80)
KEY = "sk-secret-of-the-model"


@pytest.fixture(scope="module")
def hf():
    return thinking_tokenizer("switch")


@pytest.fixture(scope="module")
def name(tmp_path_factory, hf):
    """No weights, and an architecture that nobody knows."""
    hf.chat_template = hf.chat_template.replace("<think></think>", "<|start|>")
    hf.save_pretrained(folder := tmp_path_factory.mktemp("served"))
    (folder / "config.json").write_text(json.dumps({"model_type": "unheard-of"}))
    return str(folder)


def connect(name, mock, prompt=PROMPT, **options):
    return Engine.load(ModelConfig(name, url=mock.url, **options), prompt)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    "steps",
    [
        ["One.\n", "\ntwo\n", "So 3"],
        ["a\n", ""],
        ["a long line ", "that is cut\n", "7"],
        ["π is 数\n", "7"],
    ],
    ids=["blank line", "end after a separator", "step limit", "split characters"],
)
def test_each_dialect_gives_the_steps_that_our_own_runtime_would(hf, name, dialect, steps):
    with mock_server(hf, name, ["".join(steps)], dialect) as mock:
        result = connect(name, mock).solve("?", Strategy(Greedy()))
    assert ([step.text for step in result.tree], result.stop) == (steps, "end_of_text")
    assert result.usage.generated_tokens == len(hf.encode("".join(steps))) + 1
    assert (result.usage.flops, result.usage.cached_tokens) == (None, None)
    prompt = mock.bodies[-1]["prompt"]
    assert prompt.startswith("?") if dialect == "plain" else prompt[:2] == hf.encode("<|start|>?")  # one start token


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_limit_inside_a_character_loses_nothing(hf, name, dialect):
    text = "a" * 11 + "数"
    with mock_server(hf, name, [text], dialect) as mock:
        result = connect(name, mock, replace(PROMPT, max_tokens=12)).solve("?", Strategy(Greedy()))
    assert (result.stop, result.usage.generated_tokens) == ("length_limit", 12)


@pytest.mark.parametrize("algorithm", algorithms.__all__)
def test_each_algorithm_is_seeded_and_keeps_to_its_budget(hf, name, algorithm):
    solutions = [f"{a}\n{b}\nSo {len(a + b)}" for a in ("a", "bb") for b in ("c", "ddd")]
    strategy = Strategy(getattr(algorithms, algorithm)(), Rule(lambda node: 1 / len(node.response)), 100)
    with mock_server(hf, name, solutions, "vllm") as mock:
        engine = connect(name, mock)
        first, again = engine.solve("?", strategy), engine.solve("?", strategy)
    assert first == again
    assert first.response in solutions
    assert first.usage.generated_tokens <= 100
    assert len(set(first.responses)) > 1 or algorithm in ("Greedy", "Adaptive", "EarlyStop")


def test_a_thought_is_held_to_its_limits(hf, name):
    solutions = ["<think>a</think>1", "<think>aWait, bbbbbb", "<think>aWait, b\n</think>\n\n2"]
    prompt = replace(PROMPT, thinking=True, min_thinking=4, thinking_budget=8)
    with mock_server(hf, name, solutions, "vllm") as mock:
        result = connect(name, mock, prompt).solve("?", Strategy(Greedy()))
    assert (result.reasoning, result.answer) == ("aWait, b", "2")
    assert result.usage.discarded_tokens > 0


def test_requests_are_bounded_retried_and_then_stop_the_search_with_no_key_shown(hf, name, monkeypatch, caplog):
    monkeypatch.setenv("BRANCHWISE_MODEL_API_KEY", f"{KEY}\n")
    with mock_server(hf, name, ["a\n1", "b\n2"], "vllm", key=KEY) as mock:
        engine, strategy = connect(name, mock, max_requests=3, retry_seconds=1), Strategy(BestOfN(12), budget=2000)
        mock.pause = 0.02
        undisturbed, mock.failures = engine.solve("?", strategy), 2
        assert mock.most_running == 3
        assert engine.solve("?", strategy) == undisturbed
        mock.failures = 10**6
        with pytest.raises(WorkerError, match=r"status 503.*\[key\].*for 1 seconds"):
            engine.solve("?", strategy)
    assert "Trying again" in caplog.text
    assert KEY not in caplog.text


def test_what_cannot_work_gets_one_message_before_any_search(hf, name, monkeypatch):
    with pytest.raises(InputError, match=r"Cannot reach.*Check model\.url"):
        Engine.load(ModelConfig(name, url=f"http://127.0.0.1:{free_port()}/v1"))
    with mock_server(hf, "other", ["1"], "vllm", key=KEY, logprobs=False) as mock:
        for key, message in [("", "needs a key"), ("wrong", "refuses the key"), (KEY, "but other.*served_name")]:
            monkeypatch.setenv("BRANCHWISE_MODEL_API_KEY", key)
            with pytest.raises(InputError, match=message):
                connect(name, mock)
        engine, requests = connect(name, mock, served_name="other"), len(mock.bodies)
        refused = {
            "verifier=confidence needs log-prob": Strategy(Greedy()),
            "search needs log-prob": Strategy(DeepConf(), None),
            "judge needs log-prob": Strategy(Greedy(), Judge()),
            "hidden states": Strategy(Greedy(), Tap((1,))),
        }
        for message, strategy in refused.items():
            with pytest.raises(InputError, match=message):
                engine.check(["?"], strategy)
        assert len(mock.bodies) == requests
        assert engine.solve("?", Strategy(Greedy(), None)).answer == "1"
        mock.name, mock.dialect = "swapped", "sglang"
        with pytest.raises(InputError, match="has changed from the model other to swapped"):
            engine.solve("?", Strategy(Greedy(), None))
    for override, message in [("verifier=head", "hidden states"), ("model.url=http://me:pw@127.0.0.1", "not in it")]:
        with pytest.raises(SystemExit, match=message):
            main(["evaluate", f"model.url={mock.url}", override])


def test_a_control_token_in_a_question_is_sent_as_text_or_refused(hf, name):
    with mock_server(hf, name, ["1"], "vllm") as mock:
        connect(name, mock).solve("<|end|>", Strategy(Greedy()))
        assert mock.bodies[-1]["prompt"].count(hf.eos_token_id) == 1
        mock.dialect = "plain"
        with pytest.raises(InputError, match="spells a control token"):
            connect(name, mock).solve("<|end|>", Strategy(Greedy()))


@pytest.mark.parametrize("dialect", ["vllm", "llamacpp"])
def test_a_judge_can_be_on_a_server(hf, name, dialect, tiny, capsys):
    with mock_server(hf, name, ["1"], dialect) as mock:
        judge = ["verifier=judge", f"verifier.uri={name}", f"verifier.url={mock.url}"]
        main(["solve", "?", f"model.name={tiny}", "prompt.examples=[]", "search=greedy", "budget=70", *judge])
    output = capsys.readouterr().out
    assert output.startswith("0.67")
    assert "GFLOP" not in output


def test_text_without_ids_gets_no_space_from_sentencepiece():
    pieces = ["<unk>", "<s>", "</s>", "▁", "1", "2", "5", "\n"]
    hf = transformers.LlamaTokenizer(vocab={piece: number for number, piece in enumerate(pieces)}, merges=[])
    tokenizer, listed = Tokenizer(hf, 8, frozenset({2})), [{"id": token, "logprob": 0} for token in (4, 5)]
    assert tokenizer.encode("5") == [3, 6]
    reply = Reply.of({"choices": [{"text": "125", "finish_reason": "stop", "logprobs": {"content": listed}}]})
    assert [token for token, _ in reply.tokens("\n", tokenizer, scored=True)] == [4, 5, 6, 7]


def test_a_busy_moment_at_the_start_is_not_taken_for_a_missing_feature(hf, name):
    with mock_server(hf, name, ["1"], "vllm") as mock:
        mock.failures = 1
        assert connect(name, mock).solve("?", Strategy(Greedy())).score == pytest.approx(0.607, abs=0.001)
