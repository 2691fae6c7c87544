"""An outside generator, against mocks of each dialect. `tests/flows/test_llama_server.py` has a real one."""

import json
import math
import time
from dataclasses import replace
from email.utils import formatdate

import pytest
import transformers

from branchwise.engine import BestOfN, DeepConf, Engine, Greedy, InputError, Judge, Math, ModelConfig, Prompt, Strategy
from branchwise.engine.errors import WorkerError
from branchwise.engine.models.tokenizer import Tokenizer
from branchwise.engine.remote.cards import ModelCard, find_card
from branchwise.engine.remote.replies import Reply
from branchwise.engine.remote.server import _PROBE
from branchwise.engine.runtime.requests import Sampling
from branchwise.engine.search import algorithms
from branchwise.engine.search.forecast import History
from branchwise.engine.verifiers.head import Tap
from branchwise.flows.cli import main
from support.fakes import Rule
from support.mock_server import DIALECTS, mock_server
from support.thinker import thinking_tokenizer
from support.waiting import free_port

PROMPT = Prompt(max_step_tokens=12, max_tokens=80, cue=False)
KEY = "sk-secret-of-the-model"


@pytest.fixture(scope="module")
def hf():
    return thinking_tokenizer("switch")


@pytest.fixture(scope="module")
def name(tmp_path_factory, hf):
    """No weights, and an architecture that nobody knows."""
    hf.chat_template = hf.chat_template.replace("<think></think>", "<|start|>")
    hf.save_pretrained(folder := tmp_path_factory.mktemp("served"))
    (folder / "config.json").write_text(json.dumps({"model_type": "unheard-of", "hidden_size": 64}))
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
    assert first == replace(again, usage=replace(again.usage, discarded_tokens=first.usage.discarded_tokens))
    assert first.response in solutions
    assert first.usage.generated_tokens <= 100
    assert len(set(first.responses)) > 1 or algorithm in ("Greedy", "Adaptive", "EarlyStop")


def test_best_of_eight_thoughts_are_asked_for_together(hf, name):
    solutions = [f"<think>{letter * 40}</think>{letter}" for letter in "abcd"]
    with mock_server(hf, name, solutions, "vllm", max_model_len=32768) as mock:
        engine = connect(name, mock, replace(Prompt.preset("thinking"), cue=False))
        mock.pause = 0.3
        result = engine.solve("?", Strategy(BestOfN(8), budget=16384))
    assert mock.most_running >= 6
    assert (len(result.responses), result.usage.discarded_tokens) == (8, 0)


@pytest.mark.parametrize("budget", [40, 47, 61])
def test_rollouts_past_the_budget_are_cut_as_if_each_had_waited_its_turn(hf, name, budget):
    async def one_by_one(tree):
        while tree.remaining:
            await tree.rollout(tree.root)

    with mock_server(hf, name, ["a\nSo 1", "bbbbbbb\ncccccccc\nSo 2", "d\ne\nf\nSo 3"], "vllm") as mock:
        engine = connect(name, mock, replace(PROMPT, max_step_tokens=9))
        engine.history = History(length=1, rollouts=64, credit=0.5)
        found, expected = (engine.solve("?", Strategy(each, budget=budget)) for each in (BestOfN(8), one_by_one))
    assert found.usage.discarded_tokens > 0
    assert found == replace(expected, usage=replace(expected.usage, discarded_tokens=found.usage.discarded_tokens))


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
            "hidden states": Strategy(Greedy(), Tap((1,))),
        }
        for message, strategy in refused.items():
            with pytest.raises(InputError, match=message):
                engine.check(["?"], strategy)
        assert len(mock.bodies) == requests
        assert engine.solve("?", Strategy(Greedy(), Judge())).answer == "1"
    for override, message in [("verifier=head", "hidden states"), ("model.url=http://me:pw@127.0.0.1", "not in it")]:
        with pytest.raises(SystemExit, match=message):
            main(["evaluate", f"model.url={mock.url}", override])


def test_a_control_token_in_a_question_is_sent_as_text_or_refused(hf, name):
    with mock_server(hf, name, ["1"], "vllm") as mock:
        connect(name, mock).solve("<|end|>", Strategy(Greedy()))
        assert mock.bodies[-1]["prompt"].count(hf.eos_token_id) == 1
        with pytest.raises(InputError, match="spells a control token"):  # a schema goes to the chat API, as text
            connect(name, mock, replace(PROMPT, json_schema={})).solve("<|end|>", Strategy(Greedy()))
        mock.dialect = "plain"
        with pytest.raises(InputError, match="spells a control token"):
            connect(name, mock).solve("<|end|>", Strategy(Greedy()))


@pytest.mark.parametrize("dialect", ["vllm", "llamacpp"])
def test_a_judge_can_be_on_a_server(hf, name, dialect, tiny, capsys):
    with mock_server(hf, name, ["1"], dialect) as mock:
        judge = ["verifier=judge", f"verifier.uri={name}", f"verifier.url={mock.url}"]
        main(
            [
                "solve",
                "?",
                f"model.name={tiny}",
                "prompt=small",
                "prompt.examples=[]",
                "search=greedy",
                "budget=100",
                *judge,
            ]
        )
    output = capsys.readouterr().out
    assert output.startswith("0.75")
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


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("start", range(8, 12))
def test_a_step_that_ends_inside_a_character_goes_on_with_that_character(hf, name, dialect, start):
    text = "a" * start + "😀数学😀😀 b\n答案 7"
    with mock_server(hf, name, [text], dialect) as mock:
        engine = connect(name, mock, replace(PROMPT, system="Keep this\nsecret."))
        result = engine.solve("?", Strategy(Greedy()))
    assert (result.response, result.stop) == (text, "end_of_text")
    assert result.usage.generated_tokens == len(hf.encode(text)) + 1


@pytest.mark.parametrize("dialect", DIALECTS)
def test_an_empty_reply_that_is_cut_off_finishes_no_solution(hf, name, dialect):
    with mock_server(hf, name, ["It is 7\nor 8"], dialect) as mock:
        engine = connect(name, mock)

        def fill_up(node):
            mock.is_full = True
            return 0.5

        result = engine.solve("?", Strategy(Greedy(), Rule(fill_up)))
        assert (result.response, result.stop, result.finished, result.answer) == (
            "It is 7",
            "length_limit",
            False,
            None,
        )
        assert engine.solve("?", Strategy(BestOfN(), budget=6)).solutions == 0  # and the search ends


def test_a_truncated_body_is_asked_for_again(hf, name):
    with mock_server(hf, name, ["a\n1"], "vllm") as mock:
        mock.truncations = 1
        engine, mock.truncations = connect(name, mock), 2
        assert engine.solve("?", Strategy(Greedy())).response == "a\n1"
        assert mock.truncations == 0


@pytest.mark.parametrize("by_date", [False, True])
def test_nothing_is_sent_before_retry_after_allows(hf, name, by_date):
    with mock_server(hf, name, ["1"], "vllm") as mock:
        engine, asked = connect(name, mock), len(mock.times)
        allowed = math.ceil(time.time()) + 1 if by_date else time.time() + 1
        mock.failures, mock.retry_after = 1, formatdate(allowed, usegmt=True) if by_date else "1"
        assert engine.solve("?", Strategy(Greedy())).response == "1"
        assert mock.times[asked + 1] >= allowed - 0.01
        mock.failures, mock.retry_after = 1, "3600"
        with pytest.raises(WorkerError, match="asks for a wait of 3600 seconds"):
            engine.solve("?", Strategy(Greedy()))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_lone_model_under_another_name_needs_the_users_word(hf, name, dialect):
    with mock_server(hf, "other", ["1"], dialect) as mock:
        with pytest.raises(InputError, match=r"does not serve .*, but other.*served_name"):
            connect(name, mock)
        assert connect(name, mock, served_name="other").solve("?", Strategy(Greedy())).response == "1"


@pytest.mark.parametrize(
    ("entry", "served_name", "refusal"),
    [
        ({"id": "smollm2-360m-instruct-q4_k_m.gguf"}, None, None),
        ({"id": "bartowski/SmolLM2-360M-Instruct-GGUF:Q8_0"}, None, None),
        ({"id": "prod", "root": "/models/SmolLM2-360M-Instruct"}, None, None),
        ({"id": "prod", "root": "/weights"}, "prod", None),
        ({"id": "HuggingFaceTB/SmolLM2-1.7B-Instruct"}, None, "does not serve"),
        ({"id": "HuggingFaceTB/SmolLM2-360M"}, None, "does not serve"),
        ({"id": "model.gguf"}, None, "does not serve"),
        ({"id": "SmolLM2-1.7B-Instruct"}, "SmolLM2-1.7B-Instruct", "has loaded SmolLM2-1.7B"),
        ({"id": "prod", "root": "HuggingFaceTB/SmolLM2-1.7B-Instruct"}, "prod", "has loaded"),
        ({"id": "HuggingFaceTB/SmolLM2-360M-Instruct", "root": "team/tuned"}, None, "has loaded team/tuned"),
    ],
)
def test_a_card_must_be_of_the_model_that_results_will_name(entry, served_name, refusal):
    ours, cards = "HuggingFaceTB/SmolLM2-360M-Instruct", ModelCard.all_in({"data": [entry]})
    if refusal:
        with pytest.raises(InputError, match=refusal):
            find_card(cards, served_name or ours, ours, "the url", "model")
    else:
        assert find_card(cards, served_name or ours, ours, "the url", "model").id == entry["id"]


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("difference", ["merges", "numbers"])
def test_no_token_id_goes_to_another_vocabulary(hf, name, dialect, difference):
    document = json.loads(hf.backend_tokenizer.to_str())
    vocabulary = document["model"]["vocab"]
    if difference == "merges":
        vocabulary["To"], document["model"]["merges"] = vocabulary.pop("ĊT"), [["T", "o"]]
    else:  # it counts every text as ours does
        document["model"]["vocab"] = {piece: len(vocabulary) - 1 - number for piece, number in vocabulary.items()}
    core, names = type(hf.backend_tokenizer).from_str(json.dumps(document)), hf.special_tokens_map
    other = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **names)
    with mock_server(other, name, ["1", f"{_PROBE}, 4"], dialect) as mock:
        if difference == "merges" or dialect in ("vllm", "llamacpp"):
            with pytest.raises(InputError, match="does not use the tokenizer"):
                connect(name, mock)
            assert all(isinstance(body["prompt"], str) for body in mock.bodies)
        else:  # its replies show no ids
            assert connect(name, mock).solve("?", Strategy(Greedy())).response == "1"
            assert isinstance(mock.bodies[-1]["prompt"], str)


@pytest.mark.parametrize(
    ("dialect", "change", "message"),
    [
        ("sglang", {"name": "swapped"}, "to swapped"),
        ("sglang", {"weight_version": "2"}, "version 2"),
        ("vllm", {"card": {"root": "/other"}}, "to other weights"),
        ("llamacpp", {"card": {"meta": {"size": 1}}}, "to other weights"),
    ],
)
def test_a_swapped_model_writes_no_step(hf, name, dialect, change, message):
    with mock_server(hf, name, ["1"], dialect) as mock:
        engine = connect(name, mock)
        vars(mock).update(change)
        with pytest.raises(InputError, match=f"has changed from the model .*{message}"):
            engine.solve("?", Strategy(Greedy()))


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
@pytest.mark.parametrize("temperature", [0.3, 0.7, 1.5])
def test_confidence_has_one_scale_at_any_temperature(hf, name, dialect, temperature):
    with mock_server(hf, name, ["a\n1"], dialect) as mock:
        engine = connect(name, mock)
        greedy = engine.solve("?", Strategy(Greedy()))
        sampled = engine.solve("?", Strategy(BestOfN(1), sampling=Sampling(temperature)))
    assert greedy.score == pytest.approx(math.exp(-0.5))
    # At a low temperature, the share of rare tokens is lost in rounding.
    assert sampled.score == pytest.approx(greedy.score, abs=0.03 if temperature < 0.5 else 1e-6)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_cue_draws_the_answer_through_a_server(hf, name, dialect):
    reply = "$64 for 16"
    with mock_server(hf, name, [reply, f"{reply}\nThe answer is 64\nAnd so on"], dialect) as mock:
        engine = connect(name, mock, replace(PROMPT, cue=True))
        result = engine.solve("?", Strategy(Greedy(), task=Math()))
    assert (result.response, result.answer, result.tree[-1].cue) == (reply, "64", "The answer is 64")
    prompt = mock.bodies[-1]["prompt"]
    assert (prompt if dialect == "plain" else hf.decode(prompt)).endswith(f"{reply}\nThe answer is")
