"""What no small model's search gives on demand: a thought, text and parallel calls in one stream, and a failure."""

import json

from openai import omit
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.chat import ChatCompletionChunk, ParsedChatCompletionMessage
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from branchwise.engine.calls import Call
from branchwise.engine.search.result import Usage
from branchwise.engine.serving.messages import Outcome, Progress, SearchReport, Solution
from branchwise.engine.serving.protocol.errors import APIError
from branchwise.engine.serving.protocol.requests import Chat
from branchwise.engine.serving.protocol.responses import CompletionReply
from branchwise.engine.serving.protocol.responses_api.reply import ResponseReply
from branchwise.engine.serving.protocol.responses_api.request import ResponseRequest
from support.servers import chat

CALLS = [Call("weather", {"city": "Rome"}), Call("roll", {})]
SPELLED = [("weather", '{"city": "Rome"}'), ("roll", "{}")]
PROGRESS = Progress(steps=0, solutions=0, generated_tokens=0, budget=9)
# The third is from a search that has started again on another replica.
PIECES = ("text", 0, ""), ("reasoning", 0, "Hm"), ("reasoning", 0, "Hm, so"), ("text", 0, "Let me")


def streamed(reply, error=None):
    solution = Solution(
        text="Let me look.", reasoning="Hm, so", calls=CALLS, text_tokens=3, finish_reason="tool_calls", path=(0,)
    )
    outcome = Outcome(solutions=[solution], search=SearchReport.model_construct(usage=Usage()))
    events = [event for piece in PIECES for event in reply.progress(0, PROGRESS, *piece)]
    events += reply.failure(error) if error else reply.ending([outcome])
    return [json.loads(line[6:]) for line in "".join(events).splitlines() if line.startswith("data: {")]


def test_openais_client_puts_a_chats_chunks_together():
    state = ChatCompletionStreamState()
    for chunk in streamed(CompletionReply(Chat(**chat(stream=True)), "m")):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    message = state.get_final_completion().choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm, so", "Let me look.")
    assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == SPELLED
    assert len({call.id for call in message.tool_calls}) == 2


def response_events(error=None):
    events = streamed(ResponseReply(ResponseRequest(input="?", stream=True), "m"), error)
    state = ResponseStreamState(input_tools=omit, text_format=omit)
    parsed = TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    return [each for event in parsed for each in state.handle_event(event)]


def test_openais_client_puts_a_responses_events_together_and_takes_its_items_back():
    events = response_events()
    thought, _, *calls = output = events[-1].response.output
    assert [event.snapshot for event in events if event.type == "response.output_text.delta"][-1] == "Let me look."
    assert (thought.content[0].text, [(call.name, call.arguments) for call in calls]) == ("Hm, so", SPELLED)
    (turn,) = ResponseRequest(input=[item.to_dict() for item in output]).as_chat().messages
    assert (turn.plain["content"], list(map(Call.of, turn.tool_calls))) == ("Let me look.", CALLS)


def test_a_message_that_the_client_has_parsed_comes_back_as_history():
    parsed = ParsedChatCompletionMessage[dict](role="assistant", content='{"a": 1}', parsed={"a": 1}).model_dump()
    marked = {"type": "text", "text": "And now?", "prompt_cache_breakpoint": {"mode": "explicit"}}
    turns = Chat(messages=[parsed, {"role": "user", "content": [marked]}]).messages
    assert [turn.plain["content"] for turn in turns] == ['{"a": 1}', "And now?"]


def test_a_failure_ends_either_stream_with_its_cause():
    error = APIError(503, "It has died.")
    assert response_events(error)[-1].response.error.message == "It has died."
    assert streamed(CompletionReply(Chat(**chat(stream=True)), "m"), error)[-1]["error"]["message"] == "It has died."
