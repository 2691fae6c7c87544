"""`export`, on stored trees that are written by hand, and on real runs."""

import json
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from branchwise.engine import Conversation, InputError
from branchwise.engine.calls import Call, join_calls
from branchwise.engine.data.splits import is_held_out
from branchwise.engine.files import write_document
from branchwise.flows.cli import main
from branchwise.flows.config.compose import from_yaml, to_yaml
from branchwise.flows.export import export
from support.coin import copier_problems, save_copier
from support.labels import write_rows
from support.reports import read_rows, rewrite

STORED = Path(__file__).parents[1] / "formats"
QUESTIONS = [f"Ann has 3 {a}{b}x. How many?" for a in "abcd" for b in "abcde"]
TRAINING = [question for question in QUESTIONS if not is_held_out(question, 0.25)]
FILE = {"path": "problems.csv", "train_path": None, "split": "train", "test_fraction": 0.25}
HUB = {"id": None, "test": "test", "train": None}


def node(path, text, correct=None, score=0.5, stop="end_of_text", **more):
    return {"path": path, "text": text, "score": score, "stop": stop, "correct": correct, **more}


def stored(folder, nodes=None, questions=TRAINING[:1], prompt=None, chosen=(0,), url=None, **data):
    config = {"data": FILE | {"hub": HUB} | data, "prompt": prompt or {}, "url": url, "labels": {"path": None}}
    write_document(folder / "run.json", 1, {"identity": config})
    rows = [{"format_version": 1, "question": question, "answer": "3"} for question in questions]
    write_rows(folder / "trees.jsonl", [row | {"nodes": nodes or [node([0], "3", True)]} for row in rows])
    write_rows(folder / "predictions.jsonl", [row | {"chosen": chosen} for row in rows])
    return str(folder)


def sweep(folder):
    write_document(folder / "run.json", 1, {"identity": {}})
    write_document(folder / "summary.json", 1, {"parts": sorted(path.name for path in folder.glob("[0-9]"))})
    return str(folder)


def asked(run, *more):
    return [row["prompt"][-1]["content"] for row in export(run, "sft", *more)]


def replies(run, form, *columns):
    return [
        tuple(row[key] if key == "label" else row[key][0]["content"] for key in columns) for row in export(run, form)
    ]


def test_each_format_ranks_the_distinct_finished_solutions(tmp_path):
    nodes = [
        node([0], "  def f():\n\n", stop="separator"),
        node([0, 0], "    return 3\n", True, 0.1, cue="The answer is 3"),
        node([1], "best", True, 0.9),
        node([2], "best", True, 0.9),
        node([3], "weak", False, 0.2),
        node([4], "convincing", False, 0.8),
        node([5], "cut off", score=1, stop="length_limit"),
        node([6], " ", False),
        node([7], "half \ufffd", stop="step_limit"),
        node([7, 0], "\ufffd a character", True, 1),
        node([8], "disputed", True, 1),
        node([9], "disputed", False, 1),
    ]
    run, own = stored(tmp_path / "a", nodes, chosen=[0, 0]), "def f():\n\n    return 3\nThe answer is 3"
    assert replies(run, "sft", "completion") == [(own,)]
    assert replies(run, "dpo", "chosen", "rejected") == [(own, "convincing"), ("best", "weak")]
    labelled = [(own, True), ("best", True), ("convincing", False), ("weak", False)]
    assert replies(run, "kto", "completion", "label") == labelled
    assert replies(stored(tmp_path / "b", nodes, chosen=[4]), "sft", "completion") == [("best",)]


def test_a_row_has_the_whole_prompt_and_the_thought_and_no_stop_string(tmp_path):
    prompt = {"system": "S", "examples": [{"question": "Q", "solution": "A"}], "instruction": "I", "thinking": True}
    nodes = [node([0], "Hmm. Q: \n</think>\n3\nQ: ", True, stop="stop_string")]
    turns = ("system", "S"), ("user", "Q"), ("assistant", "A"), ("user", f"{TRAINING[0]}\n\nI")
    assert list(export(stored(tmp_path, nodes, prompt=prompt | {"stop": ["Q: "]}), "sft")) == [
        {
            "prompt": [{"role": role, "content": content} for role, content in turns],
            "completion": [{"role": "assistant", "content": "<think>\nHmm. Q:\n</think>\n\n3"}],
            "chat_template_kwargs": {"enable_thinking": True},
        }
    ]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({"split": "all"}, TRAINING),
        ({"split": "all", "path": None}, TRAINING),
        ({"split": "all", "path": None, "hub": HUB | {"id": "a/b", "test": "train"}}, TRAINING),
        ({"train_path": "train.csv"}, QUESTIONS),
        ({"path": None, "hub": HUB | {"id": "a/b", "train": "train"}}, QUESTIONS),
        ({"split": None}, "data.split=train"),
        ({"split": None, "path": None}, "data.split=train"),
        ({"split": "test"}, "data.split=train"),
        ({"split": "all", "train_path": "train.csv"}, "data.split=train"),
        ({"split": "all", "path": None, "hub": HUB | {"id": "a/b", "train": "train"}}, "data.split=train"),
        ({"path": None, "hub": HUB | {"id": "a/b"}}, "is all test problems"),
        ({"url": "http://127.0.0.1:1"}, "Export the gateway's record"),
    ],
)
def test_no_test_problem_is_exported(tmp_path, data, expected):
    assert 0 < len(TRAINING) < len(QUESTIONS)
    run = stored(tmp_path, questions=QUESTIONS, **data)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            asked(run)
    else:
        assert asked(run) == expected


def test_a_sweep_pools_its_solutions_and_leaves_out_variants_of_what_any_run_tests_on(tmp_path):
    variants = [question.replace("Ann has 3", "Bob has 7") for question in TRAINING]
    stored(tmp_path / "0", questions=TRAINING)
    stored(tmp_path / "1", [node([0], "3", True), node([1], "4", False)], TRAINING[:3])
    stored(tmp_path / "2", questions=variants[:1], split="test")
    assert asked(run := sweep(tmp_path)) == TRAINING[1:]
    assert replies(run, "dpo", "chosen", "rejected") == [("3", "4")] * 2
    assert asked(run, [write_rows(tmp_path / "more.jsonl", [{"question": variants[1], "answer": 7}])]) == TRAINING[2:]
    stored(tmp_path / "3", test_fraction=0.6)
    assert asked(sweep(tmp_path)) == [each for each in TRAINING[1:] if not is_held_out(each, 0.6)] != TRAINING[1:]


def test_a_file_of_test_problems_is_read_as_the_run_read_its_own(tmp_path):
    template = "Context: {story} Now say: {question}"
    rows = [{"story": story, "question": "How many?", "answer": 3} for story in ("It rains.", "Dogs bark.")]
    questions = [template.format(**row) for row in rows]
    run = stored(tmp_path / "run", questions=questions, template=template, train_path="train.csv")
    assert asked(run, [write_rows(tmp_path / "test.jsonl", rows[:1])]) == questions[1:]


def served(number, question, verdicts, **more):
    nodes = [node([at], text, correct) for at, (text, correct) in enumerate(verdicts.items())]
    row = {"format_version": 1, "id": str(number), "question": question, "nodes": nodes, "choices": [[0]]}
    return row | {"prompt": {"system": "Ours"}, "history": [], "feedback": {"index": 0}, **more}


def test_a_record_gives_conversations_and_calls_under_the_feedback_that_stands(tmp_path):
    history = [{"role": "user", "content": TRAINING[0]}, {"role": "assistant", "content": "3"}]
    earlier = {"role": "assistant", "tool_calls": [Call("add", {"a": 1}).message_part("x")]}
    messages = [history[0], earlier, {"role": "tool", "tool_call_id": "x", "content": "1"}]
    conversation, call = Conversation.of(messages, [{"name": "add"}]), join_calls("So.", [Call("add", {"a": 2})])
    rows = [
        served(0, "Sure?", {"no": True, "yes": False, "maybe": None}, history=history),
        served(0, "Sure?", {"no": False, "yes": True, "maybe": None}, history=history),
        served(1, conversation.dumps(), {call: True}, calls=True, request={"template_args": {"tone": "dry"}}),
        served(2, "Once upon", {"a time": True}, request={"raw": True}),
    ]
    write_rows(tmp_path / "feedback-1.jsonl", rows)
    assert replies(str(tmp_path), "dpo", "chosen", "rejected") == [("yes", "no")]
    calling, talking = export(str(tmp_path), "sft")
    assert talking["prompt"] == [{"role": "system", "content": "Ours"}, *history, {"role": "user", "content": "Sure?"}]
    assert (talking["tools"], calling["tools"]) == ([], conversation.tools)
    assert calling["chat_template_kwargs"] == {"enable_thinking": False, "tone": "dry"}
    assert calling["prompt"][2]["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1}}
    made = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
    assert calling["completion"] == [{"role": "assistant", "content": "So.", "tool_calls": [made]}]
    with pytest.raises(InputError, match="nothing to export"):
        asked(str(tmp_path), [write_rows(tmp_path / "test.jsonl", [{"question": TRAINING[0], "answer": 3}])])


def test_what_earlier_releases_stored_is_exported(tmp_path):
    assert replies(str(STORED / "traffic-1"), "dpo", "chosen", "rejected") == [("1", "2")]
    run = shutil.copytree(STORED / "version-1/evaluation", tmp_path / "run")
    with pytest.raises(InputError, match=r"data\.split=train"):
        asked(str(run))
    state = json.loads((run / "run.json").read_text())
    state["identity"]["data"] |= {"split": "train", "train_path": "train.jsonl"}
    (run / "run.json").write_text(json.dumps(state))
    rewrite(run / "trees.jsonl", lambda row: {"nodes": [node([0], "The answer is 2.", stop="answer")]})  # no verdict
    assert asked(str(run)) == ["What is 1 + 1?"]


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format_version": 1, "que', "damaged"), ("", "damaged"), ('{"format_version": 2}', "Upgrade")],
)
def test_a_damaged_run_is_refused_before_any_row_is_printed(tmp_path, capsys, text, message):
    run, trees = stored(tmp_path, questions=TRAINING[:2]), tmp_path / "trees.jsonl"
    trees.write_text(f"{trees.read_text().splitlines()[0]}\n{text}")
    with pytest.raises(SystemExit, match=message):
        main(["export", run])
    assert not capsys.readouterr().out


def test_the_command_ends_quietly_when_its_reader_does(tmp_path):
    run = stored(tmp_path, [node([at], f"{at} " * 999, True) for at in range(100)])
    command = [sys.executable, "-m", "branchwise.flows", "export", run, "--format", "kto"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline())["label"] is True
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_a_stored_config_reads_back_with_no_interpolation():
    config = {"prompt": {"system": r"${oc.env:HOME} \${a} \\${b}", "stop": ["${"]}}
    assert from_yaml(to_yaml(config)) == config
    assert from_yaml("a: ${oc.env:HOME}") == {"a": "${oc.env:HOME}"}


@pytest.mark.process
def test_a_pipeline_ends_with_a_recommendation_and_its_labels_are_exported(run, tmp_path, capsys):
    from branchwise.flows import api

    golds = {row["question"]: row["answer"] for row in copier_problems(80)}
    problems = write_rows(tmp_path / "problems.jsonl", copier_problems(80))
    own = f"model.name={save_copier(tmp_path / 'copier')}", f"data.path={problems}", "data.limit=null", "task=math"
    summary = run("pipeline", "out", *own, "prompt=small", "search=best_of_n", "gate.fraction=0.5")
    *_, command = (printed := capsys.readouterr().out).splitlines()
    assert printed.index("\nUse ") > printed.index("MLflow: ")
    assert command.startswith(f"  branchwise deploy --config-dir {tmp_path / 'out/evaluate-'}")

    rows = list(export(str(tmp_path / "out"), "kto"))
    assert {row["prompt"][0]["content"] for row in rows} == {each for each in golds if not is_held_out(each, 0.25)}
    assert all(
        row["label"] == (row["completion"][0]["content"][1:] == golds[row["prompt"][0]["content"]]) for row in rows
    )
    assert all(row["sampled_text"] for row in read_rows(tmp_path / "out/train-head/labels.jsonl"))
    written = api.export(summary["mlflow_run_id"], "kto", tmp_path / "rows.jsonl")
    assert (read_rows(written), stat.S_IMODE(written.stat().st_mode)) == (rows, 0o600)

    _, head = api.compare([tmp_path / "out/evaluate-majority", tmp_path / "out/evaluate-head"])["evaluations"]
    assert head["gain"] == summary["evaluations"]["head"]["gain"]
    assert head["gain"] == pytest.approx((len(head["gained"]) - len(head["lost"])) / head["problems"])
