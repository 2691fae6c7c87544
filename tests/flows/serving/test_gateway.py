"""One real server: the stock OpenAI client, what it refuses, load, and the death of its verifier workers."""

import asyncio
import json
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from random import Random

import httpx
import jsonschema
import openai
import psutil
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from branchwise.engine import Beam, Prompt, Strategy, load_verifier
from branchwise.flows.cli import main
from support.models import tiny_engine, tiny_tokenizer
from support.reward_models import save_trl, trl_scores
from support.servers import ENDLESS, chat, serving
from support.waiting import until

pytestmark = pytest.mark.process

QUESTION = "What is 2 + 2?"
STRATEGIES = ["adaptive", "greedy", "best_of_n", "beam", "mcts", "best_first", "dvts", "rebase"]


def schema(body):
    return {"type": "json_schema", "json_schema": {"name": "reply", "strict": True, "schema": body}}


@pytest.fixture(scope="module")
def prm(tmp_path_factory):
    return save_trl(tmp_path_factory.mktemp("prm"))


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny, prm):
    """Two verifier workers, and a pool of 80 pages."""
    overrides = "kv.pages=80", f"verifier.uri={prm}", "verifier.workers=2", "verifier.kv.pages=256"
    with serving(tmp_path_factory.mktemp("server"), tiny, *overrides) as running:
        yield running


def test_what_common_clients_add_by_themselves_is_taken(server):
    turns = [*chat()["messages"], {"role": "assistant", "content": "4", "provider_specific_fields": {"refusal": None}}]
    body = chat(
        messages=[*turns, *chat()["messages"]], tool_choice="auto", service_tier="auto", prompt_cache_retention="24h"
    )
    assert [server.post(body | more).status_code for more in ({}, {"tool_choice": "required"})] == [200, 400]


def test_real_requests_and_responses_fit_the_published_schema(server):
    base = str(server.client.base_url).removesuffix("/v1/")
    schema = httpx.get(f"{base}/openapi.json").json()
    calls = [
        ("post", "/v1/chat/completions", chat(include=["steps", "tree"], n=1)),
        ("post", "/v1/responses", {"input": QUESTION, "top_logprobs": 1}),
        ("post", "/v1/completions", {"prompt": ["2 + 2 ="], "max_tokens": 4}),
        ("post", "/v1/score", {"question": QUESTION, "steps": ["4"]}),
        ("post", "/v1/score", {"question": QUESTION, "steps": ["4"], "model": "another"}),
        ("get", "/v1/models", None),
        ("get", "/ready", None),
    ]
    for method, path, body in calls:
        operation, reply = schema["paths"][path][method], httpx.request(method, base + path, json=body, timeout=60)
        parts = [(reply.json(), operation["responses"]["200" if reply.is_success else "default"])]
        for value, part in [*parts, (body, operation["requestBody"])] if body else parts:
            described = part["content"]["application/json"]["schema"] | {"components": schema["components"]}
            jsonschema.validate(value, described)
            assert not jsonschema.Draft202012Validator(described).is_valid({})


def test_a_chat_completion_is_the_engines_own_search_with_its_true_usage(server, tiny, prm):
    extra = {"strategy": "beam", "budget": 200, "include": ["steps", "tree"]}
    question = "Add 19 and 23."  # that no other test asks, since cached pages would lower the count of scored tokens
    reply = server.client.chat.completions.create(**chat(question), seed=3, n=1, user="ann", extra_body=extra)
    ChatCompletion.model_validate(reply.to_dict())
    engine = tiny_engine(tiny, prompt=Prompt(max_step_tokens=7, max_tokens=20))
    own = engine.solve(question, Strategy(Beam(), load_verifier(prm), budget=200, seed=3))
    assert reply.choices[0].message.content == own.response
    assert [(node["text"], node["score"]) for node in reply.search["tree"]] == [(n.text, n.score) for n in own.tree]
    assert [step["score"] for step in reply.search["steps"]] == [step.score for step in own.steps]
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (own.usage.prompt_tokens, own.usage.generated_tokens)
    assert usage.completion_tokens - usage.completion_tokens_details.reasoning_tokens == sum(
        step.tokens for step in own.tree if step.path == own.path[: len(step.path)]
    )
    assert reply.search["usage"]["scored_tokens"] == own.usage.scored_tokens  # each step is still read once


def test_a_stream_has_a_role_first_a_finish_reason_last_and_the_same_text(server):
    whole = server.client.chat.completions.create(**chat())
    stream = server.client.chat.completions.create(**chat(), stream=True, stream_options={"include_usage": True})
    *chunks, last = (ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in stream)
    assert (chunks[0].choices[0].delta.role, chunks[0].progress["budget"]) == ("assistant", 48)
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, whole.choices[0].finish_reason]
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert [chunk.to_dict()["usage"] for chunk in chunks] == [None] * len(chunks)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


@pytest.mark.filterwarnings("ignore:deprecated")  # by the client
def test_a_completion_takes_its_prompt_raw_and_control_tokens_as_text(server, tiny):
    request = {"model": tiny, "prompt": "a<|end|>b", "max_tokens": 3, "extra_body": {"strategy": "greedy"}}
    reply = Completion.model_validate(server.client.completions.create(**request).to_dict())
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len("a<|end|>b"), 3)
    assert reply.choices[0].finish_reason == "length"
    chunks = server.client.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == reply.choices[0].text


def test_earlier_turns_are_in_the_prompt_and_control_tokens_stay_text(server):
    def prompt_tokens(*turns):
        messages = [{"role": role, "content": content} for role, content in turns]
        return server.post(chat(messages=messages, budget=1)).json()["usage"]["prompt_tokens"]

    assert prompt_tokens(("user", "<|end|>")) == prompt_tokens(("user", [{"type": "text", "text": "1234567"}]))
    earlier = ("developer", "ab"), ("user", "c"), ("assistant", "d")
    assert prompt_tokens(*earlier, ("user", "e")) - prompt_tokens(("user", "e")) == len("systemabusercassistantd") + 12


def text_of(reply):
    (choice,) = reply.json()["choices"]
    return choice["message"]["content"] if "message" in choice else choice["text"]


def test_the_bodies_that_harnesses_send_are_answered_at_the_cost_of_one_solution(server):
    for line in Path(__file__).with_name("harness_requests.jsonl").read_text().splitlines():
        request = json.loads(line)
        reply = server.post(request["body"], request["route"])
        assert reply.status_code == 200, (request["client"], reply.text)
        if not request["body"].get("stream"):
            assert reply.json()["search"]["strategy"] == "greedy"
            tree = server.post(request["body"] | {"include": ["tree"]}, request["route"]).json()["search"]["tree"]
            unseen = reply.json()["usage"]["completion_tokens_details"]["reasoning_tokens"]
            assert unseen == sum(step["cue_tokens"] for step in tree)


def test_a_stop_string_ends_the_search_and_greedy_text_is_streamed_as_it_comes(server):
    body = {"prompt": "2 + 2 =", "temperature": 0, "max_tokens": 60, "ignore_eos": True}
    whole = server.post(body, "completions")
    assert whole.json()["usage"]["completion_tokens"] == 60  # over the server's budget, and its max_steps
    text = text_of(whole)
    stop = next(
        text[at : at + 2] for at in range(8, 50) if text[at : at + 2].isascii() and text.find(text[at : at + 2]) == at
    )
    cut = server.post(body | {"stop": ["never", stop]}, "completions")
    assert (text_of(cut), cut.json()["choices"][0]["finish_reason"]) == (text.partition(stop)[0], "stop")
    assert cut.json()["usage"]["completion_tokens"] < 60
    lines = server.post(body | {"stop": stop, "stream": True}, "completions").text.split("\n\n")[:-2]
    pieces = [json.loads(line.removeprefix("data: "))["choices"][0]["text"] for line in lines]
    assert ("".join(pieces), len(list(filter(None, pieces))) > 3) == (text_of(cut), True)


def test_prompts_may_be_token_ids_or_lists_and_n_gives_distinct_solutions(server):
    prompts, body = ["1 + 1 =", "2 + 2 ="], {"temperature": 0, "max_tokens": 6}
    alone = [text_of(server.post(body | {"prompt": prompt}, "completions")) for prompt in prompts]
    ids = [tiny_tokenizer().encode(prompt) for prompt in prompts]
    for given in (prompts, ids):
        choices = server.post(body | {"prompt": given}, "completions").json()["choices"]
        assert [(choice["index"], choice["text"]) for choice in choices] == list(enumerate(alone))
    assert text_of(server.post(body | {"prompt": ids[1], "temperature": 1, "top_k": 1}, "completions")) == alone[1]
    assert server.post({"prompt": [272]}, "completions").status_code == 400
    several = server.client.chat.completions.create(**chat(), n=3, extra_body={"budget": 200}).choices
    assert ([each.index for each in several], len({each.message.content for each in several})) == ([0, 1, 2], 3)


def test_n_gives_that_many_choices_and_max_completion_tokens_bounds_the_usage(server):
    for fields in ({"temperature": 0}, {"top_p": 0}):
        choices = server.post(chat(n=3, **fields)).json()["choices"]
        assert [each["message"]["content"] for each in choices] == [text_of(server.post(chat(strategy="greedy")))] * 3
    for strategy, n in product(STRATEGIES, (1, 3)):
        reply = server.post(chat(max_completion_tokens=9, n=n, strategy=strategy, reasoning_effort="high")).json()
        assert (len(reply["choices"]), 0 < reply["usage"]["completion_tokens"] <= 9 * n) == (n, True)
    assert server.post(chat(n=4)).json()["search"]["budget"] == 4 * 20


def test_no_reasoning_is_one_solution_and_verbosity_is_in_the_prompt(server):
    plain, brief = (server.post(chat(reasoning_effort="none", verbosity=each)).json() for each in ("medium", "low"))
    assert (plain["search"]["strategy"], plain["usage"]["completion_tokens_details"]["reasoning_tokens"]) == (
        "greedy",
        0,
    )
    assert brief["usage"]["prompt_tokens"] - plain["usage"]["prompt_tokens"] == len("\n\nKeep your reply brief.")


def test_logprobs_spell_the_reply_and_penalties_reach_the_sampler(server):
    body = chat(logprobs=True, top_logprobs=2, temperature=0)
    (choice,) = ChatCompletion.model_validate(server.post(body).json()).choices
    tokens = choice.logprobs.content
    assert bytes(byte for each in tokens for byte in each.bytes).decode(errors="replace") == choice.message.content
    for each in tokens:
        best, _ = each.top_logprobs
        assert (best.bytes, best.logprob) == (each.bytes, pytest.approx(each.logprob, abs=1e-3))
    chunks = [chunk.choices[0] for chunk in server.client.chat.completions.create(**body, stream=True)]
    assert [each for chunk in chunks if chunk.logprobs for each in chunk.logprobs.content] == tokens

    def raw(**fields):
        reply = server.post({"prompt": "2 + 2 =", "temperature": 0, "ignore_eos": True} | fields, "completions")
        return Completion.model_validate(reply.json()).choices[0]

    plain = raw(logprobs=0, max_tokens=3, response_format=schema({"const": "a"}), ignore_eos=False).logprobs
    assert (plain.tokens, plain.text_offset) == (['"', "a", '"'], [0, 1, 2])
    for penalty in ({"frequency_penalty": -2}, {"presence_penalty": -2}, {"repetition_penalty": 0.01}):
        assert raw(**penalty).text != raw().text


def test_every_branch_follows_a_json_schema(server):
    wanted = {"type": "object", "properties": {"a": {"enum": [1, 2, 3]}, "b": {"type": "boolean"}}}
    wanted |= {"required": ["a", "b"], "additionalProperties": False}
    body = chat(response_format=schema(wanted), strategy="beam", budget=300, max_tokens=40, include=["tree"])
    responses = server.post(body).json()["search"]["responses"]
    assert len(set(responses)) > 1
    for response in responses:
        jsonschema.validate(json.loads(response), wanted)


def test_a_reply_says_how_split_its_vote_was(server):
    def consensus(*answers):
        body = chat(response_format=schema({"enum": answers}), strategy="best_of_n", budget=60, temperature=2)
        return server.post(body).json()["search"]["consensus"]

    assert 1 / 3 <= consensus(1, 2, 3) < consensus(1) == 1


def test_a_solution_that_is_too_long_to_score_is_refused_before_any_of_it_is_read(server):
    rows = server.metric("rows_total")
    assert server.post({"question": QUESTION, "steps": ["a step"] * 1000}, "score").status_code == 400
    assert server.metric("rows_total") == rows


def test_reasoning_effort_sets_the_budget(server):
    for effort, budget in (("low", 24), ("high", 192)):
        reply = server.post(chat(reasoning_effort=effort, strategy="best_of_n")).json()
        assert reply["usage"]["completion_tokens"] == budget


def test_models_lists_the_generator_and_its_strategies(server, tiny):
    assert [model.id for model in server.client.models.list()] == [tiny, "branchwise"]
    assert server.client.models.retrieve(tiny).strategies["beam"]["width"] == 4


def test_a_given_solution_gets_the_verifiers_scores(server, prm):
    reply = server.post({"question": QUESTION, "steps": ["Add them.", "So 4"]}, "score").json()
    assert reply["step_scores"] == pytest.approx(trl_scores(prm, QUESTION, ["Add them.", "So 4"]), abs=1e-4)
    assert reply["score"] == min(reply["step_scores"])
    wrong = [index for index, score in enumerate(reply["step_scores"]) if score < 0.5]
    assert (reply["threshold"], reply["first_error"]) == (0.5, min(wrong, default=None))
    assert server.post({"question": QUESTION, "steps": ["a" * 2000]}, "score").status_code == 400


def test_a_deadline_returns_the_best_answer_so_far_and_a_small_search_passes_the_huge_one(server):
    stream = server.client.chat.completions.create(**chat(), stream=True, extra_body=ENDLESS | {"deadline": 6})
    next(stream)
    assert server.post(chat()).status_code == 200
    assert server.metric("running_requests") == 1
    *_, progress, text, last = stream
    assert 0 < progress.progress["generated_tokens"] <= last.search["usage"]["generated_tokens"] < ENDLESS["budget"]
    assert last.search["deadline_reached"]
    assert text.choices[0].delta.content


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "status", "code"),
    [
        ({"model": "gpt"}, 404, "model_not_found"),
        ({"strategy": "os.system"}, 400, "invalid_value"),
        ({"strategy": {"_target_": "os.system"}}, 400, "invalid_value"),
        ({"n": 129}, 400, "invalid_value"),
        ({"min_p": 0.1}, 400, "unsupported_parameter"),
        ({"chat_template_kwargs": {"unread": 1}}, 400, None),
        ({"chat_template_kwargs": {"messages": 1}}, 400, None),
        ({"response_format": schema({"enum": ["a" * 2**15]})}, 400, "invalid_value"),
        ({"response_format": schema({"type": "array", "uniqueItems": True})}, 400, None),
        ({"response_format": schema({"$ref": "other.json"})}, 400, None),
        ({"top_logprobs": 2}, 400, "invalid_value"),
        ({"stop": list("abcdefghijklmnopq")}, 400, "invalid_value"),
        ({"budget": 10**7 + 1}, 400, "invalid_value"),
        ({"budget": True}, 400, "invalid_value"),
        ({"budget": 5, "reasoning_effort": "low"}, 400, "invalid_value"),
        ({"deadline": 301}, 400, "invalid_value"),
        ({"temperature": -1}, 400, "invalid_value"),
        ({"messages": None}, 400, "missing_required_parameter"),
        ({"messages": [{"role": "assistant", "content": "a"}]}, 400, "invalid_value"),
        (chat([{"type": "image_url", "image_url": {"url": "a"}}]), 400, "invalid_value"),
        (chat(" "), 400, None),
        (chat("a" * 1024), 400, "context_length_exceeded"),
        (chat("a" * 2**20), 413, "request_too_large"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_gets_a_4xx_in_openais_shape(server, fields, status, code, stream):
    reply = server.post(chat(stream=stream) | fields)
    assert (reply.status_code, reply.json()["error"]["code"]) == (status, code)
    assert reply.json()["error"].keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    "data", [b"{", b"[]", b"\xff", b"[" * 5000, b'{"prompt": "\\ud800"}', b'{"top_p": NaN}'], ids=len
)
def test_malformed_json_gets_400(server, data):
    reply = server.http.post("/v1/completions", content=data, headers={"Content-Type": "application/json"})
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")


def test_other_routes_methods_and_content_types_are_refused_in_the_same_shape(server):
    http = server.http
    replies = http.get("/v1/embeddings"), http.get("/v1/completions"), http.post("/v1/completions", data={"a": "b"})
    assert [reply.status_code for reply in replies if reply.json()["error"]["message"]] == [404, 405, 415]


def test_all_but_the_probes_need_the_key(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").chat.completions.create(**chat())
    routes = "/v1/models", "/metrics", "/health", "/ready"
    statuses = [server.http.get(route, headers={"Authorization": b"Bearer \xe9"}).status_code for route in routes]
    assert statuses == [401, 401, 200, 200]


def test_workers_listen_nowhere_and_the_gateway_has_no_torch(server):
    assert [worker.net_connections() for worker in server.workers()] == [[]] * 3
    assert not any("libtorch" in area.path for area in server.workers()[0].parent().memory_maps())


def test_a_taken_port_or_an_open_address_with_no_key_gets_one_message(monkeypatch):
    monkeypatch.delenv("BRANCHWISE_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = f"serve.port={taken.getsockname()[1]}"
        with pytest.raises(SystemExit, match=r"already in use\. Choose another serve\.port"):
            main(["serve", port])
        with pytest.raises(SystemExit, match="Set BRANCHWISE_API_KEY"):
            main(["serve", port, "serve.host=0.0.0.0"])


def test_64_clients_on_a_quarter_of_the_pool_they_want_leak_neither_pages_nor_memory(server):
    statuses, rng = Counter(), Random(0)

    async def client(numbers):
        for number in numbers:
            # Five pages of its own for the prompt alone, so 64 clients want over 320, and the pool has 80.
            question, leaves = f"{number:04} ".ljust(64, "?"), number % 3 == 0
            body = chat(question, strategy=rng.choice(STRATEGIES), budget=rng.choice([8, 16, 48]))
            reader, writer = await server.send(body | {"stream": rng.random() < 0.5} | (ENDLESS if leaves else {}))
            if leaves:
                await asyncio.sleep(rng.random() / 10)
            else:
                reply = await reader.read()
                statuses["error" if b'"error"' in reply else reply.split()[1]] += 1
            writer.close()

    async def load(numbers):
        await asyncio.gather(*(client(numbers) for _ in range(64)))

    def memory_after(numbers):
        asyncio.run(load(iter(numbers)))
        server.wait_for("running_requests", 0)
        server.wait_for("used_pages", 0)  # of the generator and both verifiers
        return [each.memory_info().rss / 2**20 for each in (psutil.Process(server.process.pid), *server.workers())]

    evictions, left = server.metric("evictions_total"), server.metric("requests_total", status="499")
    warm, late = memory_after(range(500)), memory_after(range(500, 2000))
    assert statuses == {b"200": 1333}
    assert server.metric("requests_total", status="499") - left == 667
    assert server.metric("requests_total", status="500") == server.metric("requests_total", status="503") == 0
    assert server.metric("evictions_total") > evictions
    # In MiB, of some 600. The tokenizer's own cache of words is still filling.
    assert max(after - before for before, after in zip(warm, late, strict=True)) < 16


def test_killing_the_verifiers_workers_loses_no_request_and_changes_no_tree(server):
    def search(seed):
        return server.post(chat(strategy="beam", budget=600, seed=seed, include=["tree"])).json()["search"]["tree"]

    with ThreadPoolExecutor(8) as pool:
        undisturbed, rows = list(pool.map(search, range(8))), server.metric("rows_total", worker="verifier-0")
        scorers = server.workers()[-2:]
        trees = pool.map(search, range(8))
        until(lambda: server.metric("rows_total", worker="verifier-0") > rows, pause=0)
        for scorer in scorers:
            scorer.suspend()
        # The first one's trees move to the second, which dies with them. Then all wait for a new worker.
        for scorer in scorers:
            time.sleep(0.3)
            scorer.kill()
        assert server.metric("running_requests") > 0
        assert list(trees) == undisturbed
    server.wait_for("worker_up", 3)
    server.wait_for("used_pages", 0)
    assert [server.metric("worker_restarts_total", worker=name) for name in ("generator", "verifier-1")] == [0, 1]


def test_stopped_verifier_workers_are_replaced_and_a_waiting_request_is_answered(server):
    expected, stopped = server.post(chat()).json()["choices"], server.workers()[-2:]
    for scorer in stopped:
        scorer.suspend()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(server.post, chat())
        until(lambda: not server.ready(), seconds=15, pause=0.1)
        assert waiting.result().json()["choices"] == expected
    assert not any(scorer.is_running() for scorer in stopped)
