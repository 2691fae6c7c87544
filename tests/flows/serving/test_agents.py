"""The stock OpenAI client with tools and with the Responses API, on a real model."""

import asyncio
import json

import jsonschema
import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from branchwise.engine import Conversation, split_calls
from branchwise.engine.serving.client import Client
from support.models import SMOL
from support.servers import KEY, chat, serving

pytestmark = [pytest.mark.process, pytest.mark.model]

QUESTION = "What is the weather in Rome? Then roll a die."


def function(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    return {"name": name, "parameters": parameters, "strict": True}


FUNCTIONS = function("weather", city={"enum": ["Oslo", "Rome"]}), function("roll", sides={"enum": [6, 20]})
TOOLS = [{"type": "function", "function": each} for each in FUNCTIONS]
FLAT_TOOLS = [{"type": "function", **each} for each in FUNCTIONS]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    overrides = "prompt.max_tokens=48", "budget=96", "search=best_of_n", "serve.record=true"
    with serving(tmp_path_factory.mktemp("agents"), SMOL, *overrides) as running:
        yield running


def complete(server, stream, **fields):
    if not stream:
        reply = server.client.chat.completions.create(model="branchwise", **fields)
        return ChatCompletion.model_validate(reply.to_dict())
    fields["stream_options"] = {"include_usage": True}
    with server.client.chat.completions.stream(model="branchwise", **fields) as events:
        return events.get_final_completion()


def respond(server, stream, **fields):
    if not stream:
        return Response.model_validate(server.client.responses.create(model="branchwise", **fields).to_dict())
    sent = server.client.responses.create(model="branchwise", stream=True, **fields)
    events = TypeAdapter(list[ResponseStreamEvent]).validate_python([event.to_dict() for event in sent])
    assert [event.sequence_number for event in events] == list(range(len(events)))
    reply, deltas = events[-1].response, "".join(getattr(event, "delta", "") for event in events)
    assert [event.item for event in events if event.type == "response.output_item.done"] == reply.output
    assert deltas == reply.output_text + "".join(getattr(item, "arguments", "") for item in reply.output)
    return reply


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_calls_two_tools_and_then_replies(server, stream):
    messages, sizes = [{"role": "user", "content": QUESTION}], []
    for each in FUNCTIONS:
        named = {"type": "function", "function": {"name": each["name"]}}
        reply = complete(server, stream, messages=messages, tools=TOOLS, tool_choice=named)
        (choice,) = reply.choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", each["name"])
        assert not choice.message.content
        jsonschema.validate(json.loads(call.function.arguments), each["parameters"])
        messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "17"}]
        sizes.append(reply.usage.prompt_tokens)
    assert sizes[0] < sizes[1]
    assert server.post({"id": reply.id, "correct": True}, "feedback").json()["right_solutions"] >= 1
    last = complete(server, stream, messages=messages, tools=TOOLS, tool_choice="none", temperature=0, stop=".")
    assert (bool(last.choices[0].message.content), last.choices[0].message.tool_calls) == (True, None)
    assert "<tool_call>" not in last.choices[0].message.content


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_calls_two_tools_and_then_replies(server, stream):
    items, fields = [{"role": "user", "content": QUESTION}], {"tools": FLAT_TOOLS, "temperature": 0}
    for each in FUNCTIONS:
        reply = respond(server, stream, input=items, tool_choice={"type": "function", "name": each["name"]}, **fields)
        (call,) = reply.output
        assert (reply.status, call.name) == ("completed", each["name"])
        jsonschema.validate(json.loads(call.arguments), each["parameters"])
        items += [call.to_dict(), {"type": "function_call_output", "call_id": call.call_id, "output": "17"}]
    last = respond(server, stream, input=items, tool_choice="none", max_output_tokens=4, **fields)
    assert (last.status, last.usage.output_tokens, bool(last.output_text)) == ("incomplete", 4, True)


def test_a_response_is_the_same_search_as_a_chat_and_can_be_structured(server):
    class Verdict(BaseModel):
        is_even: bool

    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is 4 even?"}]
    reply = server.client.responses.parse(
        model="branchwise",
        instructions="Be brief.",
        input="Is 4 even?",
        text_format=Verdict,
        reasoning={"effort": "low"},
    )
    same = server.client.chat.completions.parse(
        model="branchwise", messages=turns, response_format=Verdict, reasoning_effort="low"
    )
    assert (reply.output_parsed, reply.search["budget"]) == (same.choices[0].message.parsed, 48)
    assert (reply.usage.total_tokens, type(reply.output_parsed)) == (same.usage.total_tokens, Verdict)


@pytest.mark.parametrize(
    "fields",
    [{"store": True}, {"previous_response_id": "a"}, {"conversation": "a"}, {"input": [{"id": "a"}]}],
    ids=lambda fields: next(iter(fields)),
)
def test_what_needs_stored_state_is_refused(server, fields):
    with pytest.raises(openai.BadRequestError, match="stores no responses"):
        server.client.responses.create(**{"model": "branchwise", "input": "Hello"} | fields)
    with pytest.raises(openai.BadRequestError, match="stores no responses"):
        server.client.responses.retrieve("a")


def test_the_client_of_evaluate_sends_a_problems_tools_and_reads_its_calls(server, monkeypatch):
    monkeypatch.setenv("BRANCHWISE_API_KEY", KEY)
    question = Conversation.of(chat(QUESTION)["messages"], TOOLS[1:], "required", False).dumps()
    result = asyncio.run(Client(server.url).search(question, calls=True, temperature=0))
    assert [call.name for call in split_calls(result.response)[1]] == ["roll"]


def nested(depth):
    return function("deep", a=nested(depth - 1)["parameters"]) if depth else function("deep")


def with_result(text):
    call = {"id": "a", "type": "function", "function": {"name": "roll", "arguments": "{}"}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "a", "content": text}]
    return {"messages": chat()["messages"] + turns, "tools": TOOLS}


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"tools": [function(f"f{n}") | {"description": "Finds a thing. " * 20} for n in range(128)]}, 400, "too long"),
        ({"tools": [nested(10)]}, 200, "choices"),
        ({"tools": [nested(40)]}, 400, "levels deep"),
        ({"tools": [nested(150)]}, 400, "recursion limit"),
        (with_result("a b " * 250_000), 400, "too long"),
        (with_result("a" * 2**20), 413, "at most 1048576 bytes"),
        ({"tools": [{"type": "web_search"}]}, 400, "type function"),
    ],
    ids=range(7),
)
def test_huge_tools_and_results_get_an_answer_or_a_clear_refusal_before_the_model_runs(server, fields, status, words):
    rows = server.metric("rows_total")
    reply = server.post(chat(max_completion_tokens=2) | fields)
    assert (reply.status_code, words in reply.text) == (status, True), reply.text
    assert (server.metric("rows_total") > rows) == (status == 200)
