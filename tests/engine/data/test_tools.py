import json

import pytest

from branchwise.engine import Calls, Conversation, InputError
from branchwise.engine.data.columns import regrade
from branchwise.engine.data.dataset import DataConfig


def function(number="number", whole="object", pair="array"):
    properties = {"type": {"type": pair, "items": {"type": number}}, "unit": {"type": "string", "default": "m"}}
    return {"name": "box.area", "description": "", "parameters": {"type": whole, "properties": properties}}


TOOLS = [{"type": "function", "function": function()}]
ASKED = [{"role": "user", "content": "How large is a box of 2 by 3?"}]
CALL = {"name": "box.area", "arguments": {"type": [2, 3]}}
IN_MESSAGE = {"id": "a", "type": "function", "function": CALL | {"arguments": json.dumps(CALL["arguments"])}}
MESSAGE = {"role": "assistant", "content": None, "tool_calls": [IN_MESSAGE]}
BFCL = {"id": "box_0", "question": [ASKED], "function": [function("float", "dict", "tuple")]}
ACCEPTABLE = {"id": "box_0", "ground_truth": [{"box.area": {"type": [[2.0, 3.0], [3.0, 2.0]], "unit": ["", "m"]}}]}
RIGHT = f"<tool_call>{json.dumps(CALL)}</tool_call>"


def saved(path, *rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def check(data):
    (problem,) = data.load("all", task=Calls())
    assert (data.infer_task().name, Conversation.loads(problem.question)) == ("calls", Conversation.of(ASKED, TOOLS))
    assert [Calls().is_correct(problem, reply) for reply in (RIGHT, RIGHT.replace("3", "4"))] == [True, False]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [*ASKED, MESSAGE], "tools": TOOLS},
        {
            "messages": [*ASKED, {"role": "assistant", "function_call": IN_MESSAGE["function"]}],
            "functions": [function()],
        },
        {"messages": [*ASKED, {"role": "assistant", "content": RIGHT}], "tools": TOOLS},
        {"messages": ASKED, "tools": TOOLS, "tool_calls": [IN_MESSAGE]},
        {"query": ASKED[0]["content"], "tools": json.dumps([function()]), "answers": json.dumps([CALL])},
        BFCL | ACCEPTABLE,
    ],
)
def test_each_layout_gives_the_same_problem(tmp_path, row):
    check(DataConfig(saved(tmp_path / "a.jsonl", row)))


def test_answers_in_a_second_file_are_joined_by_id(tmp_path):
    other = {"id": "box_1", "ground_truth": []}
    problems, answers = saved(tmp_path / "a.json", BFCL), saved(tmp_path / "b.json", other, ACCEPTABLE)
    check(DataConfig(problems, answers_path=answers))
    saved(tmp_path / "possible_answer" / "a.json", other, ACCEPTABLE)
    check(DataConfig(problems))
    with pytest.raises(InputError, match="has none with the id 'box_0'"):
        DataConfig(problems, answers_path=saved(tmp_path / "c.json", other)).load("all", task=Calls())


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (BFCL, "has no answer column"),
        (BFCL | ACCEPTABLE | {"question": [ASKED, ASKED]}, "2 rounds"),
        (BFCL | {"ground_truth": [{"name": "f", "arguments": "{"}]}, "line 1: The arguments"),
        (BFCL | ACCEPTABLE | {"function": [function(), function()]}, "line 1: Two tools"),
    ],
)
def test_a_faulty_row_is_named(tmp_path, row, cause):
    with pytest.raises(InputError, match=cause):
        DataConfig(saved(tmp_path / "a.jsonl", row, row)).load("all", task=Calls())


def test_tools_beside_a_plain_answer_do_not_make_it_a_call(tmp_path):
    row = {"question": "What is 2 times 3?", "answer": "6", "tools": TOOLS}
    assert DataConfig(saved(tmp_path / "a.jsonl", row)).infer_task().name == "math"


def test_saved_responses_are_graded_as_text_as_messages_and_as_calls(tmp_path):
    responses = [
        RIGHT,
        MESSAGE,
        {"role": "assistant", "content": RIGHT},
        [CALL],
        "It is 6.",
        [CALL, CALL],
        [CALL | {"arguments": "{"}],
    ]
    saved(path := tmp_path / "a.jsonl", *(ACCEPTABLE | {"response": each} for each in responses))
    rows = list((data := DataConfig()).rows(path))
    assert data.infer_task(rows, response="").name == "calls"
    assert [correct for _, correct in regrade(rows, data.schema(Calls()))] == [True] * 4 + [False] * 3
