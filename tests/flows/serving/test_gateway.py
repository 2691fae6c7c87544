"""One real server: the stock OpenAI client, what it refuses, load, and the death of its verifier workers."""

import asyncio
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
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
from support.models import tiny_engine
from support.reward_models import save_trl, trl_scores
from support.servers import ENDLESS, chat, serving
from support.waiting import until

pytestmark = pytest.mark.process

QUESTION = "What is 2 + 2?"
STRATEGIES = ["adaptive", "greedy", "best_of_n", "beam", "mcts", "best_first", "dvts", "rebase"]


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
    body = chat(messages=[*turns, *chat()["messages"]], tool_choice="auto", service_tier="auto")
    assert [server.post(body | more).status_code for more in ({}, {"tool_choice": "required"})] == [200, 400]


def test_real_requests_and_responses_fit_the_published_schema(server):
    base = str(server.client.base_url).removesuffix("/v1/")
    schema = httpx.get(f"{base}/openapi.json").json()
    calls = [
        ("post", "/v1/chat/completions", chat(include=["steps", "tree"], n=1)),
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
        ({"n": 2}, 400, "unsupported_parameter"),
        ({"logprobs": 0}, 400, "unsupported_parameter"),
        ({"stop": ["a"]}, 400, "unsupported_parameter"),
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
