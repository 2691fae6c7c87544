"""Each setting says once whether it changes a result, and resuming, comparing and releases follow that."""

import json
from dataclasses import asdict, dataclass, is_dataclass, replace
from pathlib import Path

import pytest

from branchwise.engine import InputError
from branchwise.engine.evaluation.comparison import Evaluation, labels
from branchwise.engine.marks import Neutral, loaded, marks_of
from branchwise.engine.serving.config import ServeConfig
from branchwise.flows.config.compose import compose_all
from branchwise.flows.config.settings import Settings
from branchwise.flows.resources import solvers
from branchwise.flows.runs import run

STORED = Path(__file__).parents[1] / "formats/version-1/evaluation"


def settings(*overrides, **options):
    return Settings.parse(compose_all(overrides, **options)[0])


def undecided(kind, prefix=""):
    for name, (inner, *marks) in marks_of(kind).items():
        decisions = {"decisive", "neutral"} & set(marks)
        if not decisions and is_dataclass(inner):
            yield from undecided(inner, f"{prefix}{name}.")
        elif len(decisions) != 1:
            yield prefix + name


def test_every_setting_is_marked_decisive_or_neutral():
    assert [*undecided(Settings), *undecided(ServeConfig)] == []

    @dataclass
    class Section:
        marked: Neutral[int]
        forgotten: int

    @dataclass
    class Whole:
        section: Section

    assert list(undecided(Whole)) == ["section.forgotten"]


@pytest.mark.parametrize(
    ("override", "decides", "reloads"),
    [
        ("model.dtype=float16", True, True),
        ("kv.dtype=float16", True, True),
        ("sampling.top_k=3", True, False),
        ("verifier.kv.pages=9", True, False),
        ("model.batch_tokens=9", False, True),
        ("kv.pages=9", False, True),
        ("tensor_parallel=2", False, True),
        ("verifier.batch_tokens=9", False, False),
        ("verifier.kv.host_gb=1", False, False),
        ("concurrency=3", False, False),
    ],
)
def test_resuming_comparing_and_the_model_cache_agree_on_a_change(override, decides, reloads):
    before, after = settings(), settings(override)
    assert (run.fingerprint(before, after) != run.fingerprint(before, before)) == decides
    assert (solvers._setup(before) != solvers._setup(after)) == decides
    assert (loaded(before) != loaded(after)) == reloads


def test_a_stored_run_has_the_label_of_a_new_one_with_its_settings():
    old, again = Evaluation.read(STORED, "old"), settings(folder=STORED, name="config")
    setup = {key: value for key, value in old.summary["setup"].items() if "." not in key} | solvers._setup(again)
    assert len(set(labels([old, Evaluation("new", old.summary | {"setup": setup}, old.correct)]))) == 1


@pytest.mark.parametrize(
    ("then", "digest", "was", "stale"),
    [
        ({}, "plugins", "then", False),
        ({"task": {"_target_": "branchwise.engine.Math"}}, "plugins", "then", True),
        ({}, "verifier_digest", "b3ab15177043aca1", False),
        ({"verifier": {"uri": "builtin"}}, "verifier_digest", "b3ab15177043aca1", True),  # the 360M head of 0cdb85d
        ({"verifier": {"uri": "builtin"}}, "verifier_digest", "of a head that was replaced", False),
    ],
)
def test_a_run_from_before_the_cue_resumes_though_only_its_stale_digests_differ(tmp_path, then, digest, was, stale):
    state = json.loads((STORED / "run.json").read_text())
    for section, changes in then.items():
        state["identity"][section] = state["identity"].get(section, {}) | changes
    now = json.loads(json.dumps(state["identity"] | asdict(again := settings(folder=STORED, name="config"))))
    now["verifier"] |= then.get("verifier", {})
    state["identity"][digest], now[digest] = was, "now"
    (tmp_path / "run.json").write_text(json.dumps(state))
    if stale:
        assert run._earlier_run(tmp_path, now, again)["mlflow_run_id"] == state["mlflow_run_id"]
    else:
        with pytest.raises(InputError, match=f"another {digest}"):
            run._earlier_run(tmp_path, now, again)
    with pytest.raises(InputError, match=r"another prompt\.cue"):
        run._earlier_run(tmp_path, now | {digest: was, "prompt": now["prompt"] | {"cue": True}}, again)


def test_a_stored_run_is_not_resumed_with_a_later_setting_that_changes_results():
    before = json.loads((STORED / "run.json").read_text())["identity"]
    assert "ignore_eos" not in before["prompt"]
    again = settings(folder=STORED, name="config")
    changed = replace(again, prompt=replace(again.prompt, ignore_eos=True))
    with pytest.raises(InputError, match=r"another prompt\.ignore_eos"):
        run._earlier_run(STORED, before | json.loads(json.dumps(asdict(changed))), changed)
