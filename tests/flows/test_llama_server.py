"""Whole flows with a real llama.cpp server as the generator."""

import json
import threading

import pytest

from branchwise.engine import Engine, Greedy, InputError, ModelConfig, Prompt, Strategy
from branchwise.engine.calls import Conversation
from branchwise.engine.concurrency import run_sync
from branchwise.engine.search.run import search
from branchwise.flows.cli import main
from support.llama_server import KEY, LlamaServer, convert
from support.models import SMOL, tiny_tokenizer
from support.processes import journal_size
from support.reward_models import save_trl
from support.servers import chat, serving
from support.waiting import until

pytestmark = [pytest.mark.process, pytest.mark.model]

QUESTION = "Ann has 3 pears and buys 4 more. How many pears has she?"
SHORT = ["prompt=small", "prompt.system=null", "prompt.examples=[]", "prompt.max_tokens=14", "prompt.max_step_tokens=7"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    server = LlamaServer(tmp_path_factory.mktemp("llama") / "model.gguf", SMOL)
    convert(SMOL, server.gguf)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BRANCHWISE_MODEL_API_KEY", KEY)
        yield server
    server.kill()


@pytest.fixture(scope="module")
def prm(tmp_path_factory):
    return save_trl(tmp_path_factory.mktemp("prm"))


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_greedy_steps_are_those_of_our_own_runtime(llama, smol_fp32):
    served = Engine.load(ModelConfig(SMOL, url=llama.url))
    ours, theirs = (engine.solve(QUESTION, Strategy(Greedy())) for engine in (smol_fp32, served))
    assert len(ours.tree) > 1
    assert [(step.text, step.tokens, step.stop) for step in theirs.tree] == [
        (step.text, step.tokens, step.stop) for step in ours.tree
    ]
    assert theirs.score == pytest.approx(ours.score, abs=0.05)


def test_steps_may_end_inside_a_character(llama):
    served = Engine.load(ModelConfig(SMOL, url=llama.url), Prompt(max_step_tokens=4, max_tokens=14))
    tokens = served.encode(" ".join(["😀😀😀"] * 5), raw=True)
    result = run_sync(search(served.tree("?", Strategy(Greedy()), tokens)))
    assert result.response.startswith("😀😀")
    assert (result.stop, result.usage.generated_tokens) == ("length_limit", 14)


def test_best_of_n_with_a_judge_needs_only_the_chat_api(llama, tmp_path):
    command = [
        "evaluate",
        "model.name=nobody/SmolLM2-135M-Instruct",
        f"model.url={llama.url}",
        "model.api=chat",
        *SHORT,
    ]
    command += ["data.limit=1", "search=best_of_n", "search.n=2", "verifier=judge", "prompt.stop=[' ']"]
    main([*command, f"output={tmp_path}/out"])
    (row,) = lines(tmp_path / "out/predictions.jsonl")
    assert (row["attempts"], row["finished"], row["flops"]) == (2, True, None)
    assert 0 < row["score"] < 1
    assert min(row["prompt_tokens"], row["generated_tokens"], row["scored_tokens"]) > 0


def test_a_schema_is_passed_on_and_tools_that_the_server_would_drop_are_refused(llama):
    schema = {"type": "object", "properties": {"n": {"enum": [7]}}, "required": ["n"], "additionalProperties": False}
    served = Engine.load(ModelConfig(SMOL, url=llama.url), Prompt(max_tokens=40, json_schema=schema))
    assert json.loads(served.solve(QUESTION, Strategy(Greedy())).response) == {"n": 7}
    question = Conversation.of([{"role": "user", "content": QUESTION}], [{"name": "add"}]).dumps()
    with pytest.raises(InputError, match="does not show it the tools"):
        Engine(served.generator, Prompt(calls=True)).solve(question, Strategy(Greedy()))


def test_a_model_of_another_size_or_vocabulary_is_refused(llama, tmp_path):
    with pytest.raises(InputError, match="does not serve HuggingFaceTB/SmolLM2-360M-Instruct, but"):
        Engine.load(ModelConfig(SMOL.replace("135", "360"), url=llama.url))
    tiny_tokenizer().save_pretrained(tmp_path)
    for config, message in [({"hidden_size": 960}, "hidden size is 576, not 960"), ({}, "does not use the tokenizer")]:
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "unheard-of", **config}))
        with pytest.raises(InputError, match=message):
            Engine.load(ModelConfig(str(tmp_path), url=llama.url, served_name=SMOL))


def test_a_beam_search_loses_no_problem_when_the_server_is_killed(llama, prm, tmp_path):
    output = tmp_path / "out"
    command = ["evaluate", f"model.name={SMOL}", f"model.url={llama.url}", *SHORT, "data.limit=5", "concurrency=1"]
    command += ["search=beam", "search.width=2", f"verifier.uri={prm}", "budget=40", f"output={output}"]

    def kill_after(problems, restart):
        until(lambda: journal_size(output / "progress.db") >= problems, pause=0.05)
        llama.kill()
        if restart:
            llama.start()

    # For longer than the run waits, which stops it. Then briefly, which it outlasts.
    (killer := threading.Thread(target=kill_after, args=(1, False))).start()
    with pytest.raises(SystemExit, match="Cannot reach"):
        main([*command, "model.retry_seconds=1"])
    killer.join()
    llama.start()
    done = journal_size(output / "progress.db")
    (killer := threading.Thread(target=kill_after, args=(done + 1, True))).start()
    main(command)
    killer.join()

    summary, rows = json.loads((output / "summary.json").read_text()), lines(output / "predictions.jsonl")
    assert (summary["problems"], summary["resumed_problems"], summary["failed_problems"]) == (5, done, 0)
    assert summary["flops"] is None
    assert all(row["steps"] and row["scored_tokens"] and row["steps"][0]["score"] for row in rows)
    main(["compare", str(output), str(output)])
    assert not [path for path in output.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_a_verifier_is_trained_on_the_servers_samples(llama, tiny, tmp_path):
    words = "pears", "apples", "plums", "coins"
    rows = [{"question": f"Say yes or no to {word}.", "answer": 7} for word in words]
    (tmp_path / "problems.json").write_text(json.dumps(rows))
    (tmp_path / "even.py").write_text("def grade(problem, response):\n    return len(response) % 2 == 0\n")
    overrides = [f"model.name={SMOL}", f"model.url={llama.url}", *SHORT, "data.path=problems.json", "data.split=all"]
    overrides += [
        "verifier=prm",
        f"train.backbone={tiny}",
        "gate.required=false",
        "train.max_steps=1",
        "labels.solutions=4",
        "vote=best",
    ]
    overrides += [r"prompt.final_step='\w'", "prompt.step_separator=' '"]  # so that a solution is a word
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        main(["train-prm", *overrides, "grader._target_=even.grade", "registry.name=served", "output=out"])
    labels = lines(tmp_path / "out/labels.jsonl")
    assert (len(labels), {row["generator"] for row in labels}) == (16, {SMOL})
    assert (tmp_path / "out/model/branchwise.json").exists()


def test_the_gateway_searches_in_front_of_it(llama, prm, tmp_path):
    with serving(tmp_path, SMOL, f"model.url={llama.url}", f"verifier.uri={prm}", "verifier.workers=0") as server:
        reply = server.client.chat.completions.create(**chat(QUESTION), extra_body={"strategy": "beam"})
        assert reply.choices[0].message.content
        assert 0 < reply.search["score"] < 1
        assert reply.search["usage"]["flops"] is None
        assert server.metric("tokens_total", kind="generated") == reply.usage.completion_tokens
