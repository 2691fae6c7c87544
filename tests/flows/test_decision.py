"""Who decides the task and the prompt: the user, a verifier's card, the file, or nobody."""

import json
from dataclasses import asdict, replace

import pytest

from branchwise.engine import Auto, Choice, Code, Greedy, InputError, Label, Math, Prompt, Strategy, Text
from branchwise.engine.engine import Engine
from branchwise.engine.problem import family
from branchwise.engine.search.decision import Training
from branchwise.engine.serving.profile import Profile
from branchwise.engine.verifiers.card import Card
from branchwise.flows.config.compose import compose_all, to_yaml, versioned
from branchwise.flows.config.settings import Settings
from support.fakes import Rule, scripted_engine

LABELS = ("billing", "shipping")
TICKETS = [(f"Ticket {word} needs a look", LABELS[at % 2]) for at, word in enumerate("abcdefghijkl")]
BUILTIN = ["model=smollm2-360m", "verifier=builtin"]
FILES = {
    "sums": [(f"What is {n} + {n * n}?", n + n * n) for n in range(12)],
    "formulas": [(rf"Simplify $\frac{{{n}}}{{{n * 7}}} x^{n}$.", rf"\frac{{x^{n}}}{{7}}") for n in range(2, 14)],
    "tickets": TICKETS,
    "facts": [(f"Which city is {name}?", f"{name}ville") for name in ("Al", "Bo", "Cy", "Di", "Ed", "Flo")],
    "letters": [(f"Pick {n}.\nA. one\nB. two", "AB"[n % 2]) for n in range(12)],
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rows in FILES.items():
        lines = (json.dumps({"question": question, "answer": answer}) for question, answer in rows)
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    (tmp_path / "code.jsonl").write_text(json.dumps({"text": "Write f.", "test_list": ["assert f()", "assert f(1)"]}))


def settings(*overrides, command="evaluate"):
    return Settings.parse(compose_all(overrides)[0], command)


def trained(folder, task, prompt):
    folder.mkdir()
    Card("head", "value", "\n", (), task=task, prompt=prompt and asdict(prompt)).save(folder)
    return f"verifier.uri={folder}"


@pytest.mark.parametrize(
    ("name", "task", "preset"),
    [
        ("sums", Math(), "small"),
        ("formulas", Math(), "boxed"),
        ("tickets", Label(LABELS), "label"),
        ("facts", Text(), "short"),
        ("letters", Choice(), "choice"),
        ("code", Code(), "code"),
    ],
)
@pytest.mark.parametrize("command", ["evaluate", "train-prm", "serve"])
def test_a_file_shows_its_task(name, task, preset, command):
    found = settings(f"data.path={name}.jsonl", command=command)
    assert (found.active_task, replace(found.prompt, instruction=None)) == (task, Prompt.preset(preset))
    assert found.budget >= 2 * found.prompt.max_tokens
    assert f"Prompt: {preset}" in found.decided


@pytest.mark.parametrize("command", ["solve", "serve", "deploy"])
def test_with_nothing_to_go_by_nothing_is_taken_for_arithmetic(command):
    found = settings(command=command)
    assert (found.active_task, found.prompt, found.budget) == (Auto(), Prompt.preset("chat"), 4096)


def test_what_the_user_sets_stands():
    found = settings("data.path=tickets.jsonl", "task=text", "prompt.max_tokens=7", "budget=9")
    assert (found.active_task, found.prompt.max_tokens, found.budget) == (Text(), 7, 9)
    found = settings("data.path=tickets.jsonl", "prompt=chat")
    assert found.prompt.system is None
    assert "- billing\n- shipping" in found.prompt.messages("Where is it?")[-1]["content"]


def test_a_card_brings_its_task_and_its_prompt_and_a_stored_config_keeps_them(tmp_path):
    own = settings("data.path=tickets.jsonl", "prompt.system=Sort it.", command="train-prm")
    served = settings(trained(tmp_path / "head", own.task, own.prompt), command="serve")
    assert (served.active_task, served.prompt) == (Label(LABELS), own.prompt)
    (tmp_path / "config.yaml").write_text(to_yaml(versioned(asdict(served))))
    assert Settings.parse(compose_all([], folder=tmp_path, name="config")[0]) == served


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task=choice", "trained on the task math, and the task is choice"),
        ("prompt=chat", "trained under another prompt"),
        ("prompt.system=Be brief.", "whose system is"),
        ("data.path=facts.jsonl", "these problems are of the task text"),
        ("data.path=letters.jsonl", "these problems are of the task choice"),
    ],
)
def test_the_arithmetic_head_refuses_anything_else(override, message):
    assert settings(*BUILTIN, "prompt=small", "prompt.max_tokens=99", command="solve").active_task == Math()
    with pytest.raises(InputError, match=message):
        settings(*BUILTIN, override)


def test_a_card_chooses_no_code_and_cannot_turn_the_sandbox_off(tmp_path):
    with pytest.raises(InputError, match="a task of your own"):
        settings(trained(tmp_path / "own", {"_target_": "os.abort"}, None), command="solve")
    loose = {"_target_": "branchwise.engine.Code", "unsafe_no_sandbox": True, "site_packages": True}
    assert settings(trained(tmp_path / "loose", loose, Prompt.preset("code")), command="solve").active_task == Code()


def test_python_decides_as_the_commands_do():
    engine, verifier = Engine(scripted_engine(["billing"]).generator), Rule(lambda node: 0.5)
    assert engine.tree("?", Strategy(Greedy())).prompt == Prompt.preset("chat")
    assert engine.tree("?", Strategy(Greedy(), task=Math())).prompt == Prompt.preset("small")
    own = settings("data.path=tickets.jsonl", "prompt.system=Sort it.")
    verifier.trained_under = (Training(own.task, asdict(own.prompt)),)
    tree = engine.tree("?", Strategy(Greedy(), verifier))
    assert (tree.task, tree.prompt) == (Label(LABELS), own.prompt)
    with pytest.raises(InputError, match="trained on the task label"):
        engine.tree("?", Strategy(Greedy(), verifier, task=Math()))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_is_plain_json_or_a_file(tmp_path, encoding):
    schema = {"type": "object", "properties": {"a b": {"enum": ["it's", "${x}", 1, None], "pattern": r"\d"}}}
    (tmp_path / "schema.json").write_text(json.dumps(schema, indent=1), encoding=encoding)
    for given in (json.dumps(schema), "schema.json"):
        assert settings(f"prompt.json_schema={given}").prompt.json_schema == schema
    assert settings("prompt.json_schema={type:string}").prompt.json_schema == {"type": "string"}
    with pytest.raises(InputError, match="cannot be read"):
        settings("prompt.json_schema=missing.json")


def test_a_schema_votes_by_value_whatever_the_verifier_learned():
    found = settings(*BUILTIN, 'prompt.json_schema={"type": "object"}', command="solve")
    assert found.active_task == Auto()


def test_a_verifier_of_text_takes_no_other_tasks_file_but_its_own(tmp_path):
    uri = trained(tmp_path / "head", {"_target_": "branchwise.engine.Text"}, Prompt.preset("short"))
    with pytest.raises(InputError, match="these problems are of the task label"):
        settings(uri, "data.path=tickets.jsonl")
    card = Card.find(tmp_path / "head")
    replace(card, trained_on=tuple(family(question) for question, _ in TICKETS)).save(tmp_path / "head")
    assert settings(uri, "data.path=tickets.jsonl").active_task == Text()


def test_a_cascade_is_served_as_it_was_evaluated(tmp_path):
    uri = trained(tmp_path / "head", {"_target_": "branchwise.engine.Math"}, Prompt.preset("boxed"))
    cascade = "cascade=small-first", f"cascade.stages.small.overrides=['{uri}']"
    evaluated, served = settings(*cascade, "data.path=formulas.jsonl"), settings(*cascade, command="serve")
    assert served.stages["large"].prompt == evaluated.stages["large"].prompt == Prompt.preset("boxed")


def test_a_tasks_settings_apply_to_the_task_that_is_decided():
    assert settings("data.path=code.jsonl", "task.seconds=30").active_task == Code(seconds=30)
    assert settings("task.labels=[a,b]", command="serve").active_task == Label(("a", "b"))
    assert settings("data.path=tickets.jsonl", "task=label", command="schedule").active_task == Label(LABELS)
    with pytest.raises(InputError, match=r"no setting task\.seconds"):
        settings("data.path=facts.jsonl", "task.seconds=30")


def test_a_text_is_cued_only_where_the_answers_are_short():
    assert settings("data.path=facts.jsonl", "prompt=chat").prompt.cue
    prompt = settings("task=text", "prompt=chat", command="solve").prompt
    engine = Engine(scripted_engine(["We are sorry that it is late. It will come."]).generator, prompt)
    assert not any(step.cue_tokens for step in engine.solve("Where is it?", Strategy(Greedy(), task=Text())).tree)


def test_a_verifier_is_trained_under_what_wrote_its_labels(tmp_path):
    served = settings("data.path=tickets.jsonl", command="serve")
    origin = Profile(served.prompt, {"own": served.strategy(None)}, {}, 1).origin
    row = {"id": "a", "question": "?", "nodes": [], "feedback": {"index": 0}}
    for folder in ("traffic", "early", "run"):
        (tmp_path / folder).mkdir()
    (tmp_path / "traffic/feedback-1.jsonl").write_text(json.dumps(row | origin) + "\n")
    (tmp_path / "early/feedback-1.jsonl").write_text(json.dumps(row) + "\n")
    (tmp_path / "run/run.json").write_text(json.dumps({"format_version": 1, "identity": asdict(served)}))
    for path in ("traffic", "run/labels.jsonl"):
        found = settings(f"labels.path={path}", command="train-prm")
        assert (found.active_task, found.prompt) == (Label(LABELS), served.prompt)
    assert settings("labels.path=traffic", "prompt=chat", command="train-prm").prompt.system is None
    assert settings("labels.path=early", "registry.name=none-yet", command="train-prm").active_task == Math()
