import asyncio

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from branchwise.engine import Greedy, Strategy
from branchwise.engine.search.run import search
from branchwise.engine.serving.text_stream import TextStream
from support.fakes import scripted_engine

PIECES = st.lists(st.sampled_from(["a", "b", " ", "\n", "数", "<"]), max_size=12).map("".join)


@settings(max_examples=150)
@given(st.none() | PIECES, PIECES, st.lists(PIECES.filter(bool).map(lambda text: text[:3]), max_size=2))
def test_a_reply_ends_before_its_first_stop_string_and_its_stream_is_the_start_of_it(thought, reply, stops):
    assume(thought is None or not any(stop in "<think" for stop in stops))  # a real model's tag is one token
    text = reply if thought is None else f"<think>{thought}</think>{reply}"
    engine = scripted_engine([text], stop=tuple(stops), max_steps=99, max_step_tokens=40)
    tree, sent = engine.tree("?", Strategy(Greedy())), {"reasoning": "", "text": ""}

    def send(field, start, more):
        assert start == len(sent[field])
        sent[field] += more

    tree.policy.listener = TextStream(send, stops, raw=False, thinking=False)
    result = asyncio.run(search(tree))
    reply = reply if thought is None else reply.lstrip()
    end = next((end for end in range(len(reply) + 1) if any(stop in reply[:end] for stop in stops)), None)
    expected = reply if end is None else reply[: min(at for stop in stops if (at := reply[:end].find(stop)) >= 0)]
    assert (result.response, result.reasoning) == (expected.strip(), thought and thought.strip())
    assert (result.stop == "stop_string") == (end is not None)
    assert sent["reasoning"] == (result.reasoning or "")
    assert result.response.startswith(sent["text"])
    if not stops and result.response != "<":  # which might have begun a thought
        assert sent["text"] == result.response
