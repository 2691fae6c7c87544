import gc
import os
import re
import weakref
from dataclasses import asdict
from importlib import resources

import pytest

from branchwise.engine import Adaptive, InputError, Math, ModelConfig, Problem, Prompt, Strategy
from branchwise.flows import sweep
from branchwise.flows.config.compose import compose_all, to_yaml, versioned
from branchwise.flows.config.plugins import digest
from branchwise.flows.config.settings import Settings
from branchwise.flows.process.imports import importing
from support.fakes import scripted_engine

CHOICES = [
    f"{group.name}={file.name.removesuffix('.yaml')}"
    for group in resources.files("branchwise.conf").iterdir()
    if group.is_dir() and not group.name.startswith("_")
    for file in group.iterdir()
]


def settings(*overrides, **options):
    (config,) = compose_all(overrides, **options)
    return Settings.parse(config)


@pytest.mark.parametrize("choice", sorted(CHOICES))
def test_every_preset_composes(choice):
    overrides = [choice, "task.labels=[a,b]"] if choice == "task=label" else [choice]
    assert callable(Settings.parse(compose_all(overrides)[0], "plan").algorithm)  # which reads no data


def test_the_settings_that_open_the_config_can_be_typed_as_shown():
    text = (resources.files("branchwise.conf") / "config.yaml").read_text()
    shown = re.findall(r"^#   (\S+=.+?)  ", text, re.MULTILINE)
    assert (len(shown), compose_all(shown)[0]["prompt"]["system"]) == (20, "Be brief.")


def test_the_command_line_and_python_have_the_same_defaults():
    found = settings()
    for section in ("kv", "sampling", "data", "verifier", "labels", "train", "gate", "registry", "bench", "plan"):
        assert getattr(found, section) == type(getattr(found, section))()
    assert (found.model, found.prompt) == (ModelConfig(found.model.name), Prompt.preset("small"))
    assert found.strategy(None) == Strategy(Adaptive(), None, found.prompt.budget, task=Math())
    for choice in filter(lambda choice: choice.startswith("search="), CHOICES):
        algorithm = settings(choice).algorithm
        assert algorithm == type(algorithm)()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("budgte=9", "no setting budgte"),
        ("+kv.pagse=9", "no setting kv.pagse"),
        ("+search.m=9", "no setting search.m"),
        ("tags.team=a", r"\+tags.team=VALUE"),
        ("search=beem", "Choose from adaptive, beam"),
        ("budget=lots", "budget cannot be 'lots'"),
        ("budget=0", "budget must be above 0"),
        ("search.wave=2.5", "search.wave cannot be 2.5"),
        ("labels.test=a.jsonl", r"as in \[A,B\]"),
        ("seed=1,2", "--multirun"),
        ("budget", "KEY=VALUE"),
        ("run_name=${nothing}", "nothing"),
        ("search._target_=os.getcwd", "must name a class"),
        ("registry.name=\"a' OR 'b\"", "registry.name takes"),
    ],
)
def test_a_mistake_gets_one_message(override, message):
    with pytest.raises(InputError, match=message) as raised:
        settings(override)
    assert "\n" not in str(raised.value)


def test_values_are_read_as_people_type_them():
    found = settings(
        "task=math",
        "prompt=small",
        "data.path=données (1).jsonl",
        r"prompt.step_separator=\n\n",
        "run_name=7",
        "+tags.week=52",
    )
    assert (found.data.path, found.prompt.step_separator) == ("données (1).jsonl", "\n\n")
    assert (found.run_name, found.tags) == ("7", {"week": "52"})


def test_a_users_own_async_function_is_a_search(tmp_path, monkeypatch):
    (tmp_path / "own_search.py").write_text("async def climb(tree, k):\n    await tree.expand(tree.root, k)")
    monkeypatch.chdir(tmp_path)
    found = settings("search=greedy", "search._target_=own_search.climb", "+search.k=3")
    assert (found.search_name, scripted_engine(["so 1"]).solve("?", found.strategy(None)).solutions) == ("climb", 3)
    with pytest.raises(InputError, match="do not fit"):
        settings("search=greedy", "search._target_=own_search.climb")


def test_a_users_own_grader_is_found_and_a_broken_one_is_named(tmp_path, monkeypatch):
    (tmp_path / "own_grader.py").write_text("def ends(problem, response, mark):\n    return response.endswith(mark)")
    (tmp_path / "broken_grader.py").write_text("1 / 0")
    monkeypatch.chdir(tmp_path)
    grader = settings("grader._target_=own_grader.ends", "+grader.mark=x").active_task
    assert [grader.is_correct(Problem("1", "?", ""), response) for response in ("ax", "xa")] == [True, False]
    before = digest(section := {"_target_": "own_grader.ends"})
    assert before == digest(section) != digest({**section, "mark": "y"})
    (tmp_path / "own_grader.py").write_text("def ends(problem, response, mark): ...")
    assert before != digest(section)
    with pytest.raises(InputError, match="division by zero"):
        settings("grader._target_=broken_grader.f")


def test_a_model_folder_may_start_with_a_tilde(monkeypatch):
    monkeypatch.setenv("HOME", "/somewhere")
    found = settings("model.name=~/a", "train.backbone=~/b")
    assert (found.model.name, found.train.backbone) == ("/somewhere/a", "/somewhere/b")


def test_a_multirun_gives_each_combination_a_folder():
    configs = compose_all(["seed=range(2)", "search=beam,mcts", "output=out"], multirun=True)
    assert [(config["seed"], config["output"]) for config in configs] == [(n // 2, f"out/{n}") for n in range(4)]


def test_a_key_that_is_given_twice_neither_reorders_a_multirun_nor_loses_a_value():
    merged = "data.columns={question:q}", "data.columns={answer:a}"
    configs = compose_all(["budget=48", *merged, "seed=1,2", "budget=96,64"], multirun=True)
    assert [(config["seed"], config["budget"]) for config in configs] == [(1, 96), (1, 64), (2, 96), (2, 64)]
    assert configs[0]["data"]["columns"] == {"question": "q", "answer": "a", "id": None}


def test_a_multirun_globs_over_a_users_own_presets_too(tmp_path):
    (tmp_path / "prompt").mkdir()
    (tmp_path / "prompt/short_and_mine.yaml").write_text("system: Be brief.")
    configs = compose_all(["prompt=glob(short*)", "run_name=données (1)", "~tags"], True, tmp_path)
    assert [(config["prompt"]["system"] == "Be brief.", config["run_name"]) for config in configs] == [
        (False, "données (1)"),
        (True, "données (1)"),
    ]


@pytest.mark.parametrize("sweep", [["seed=range(999999999999)"], ["seed=range(40)", "budget=range(1,40)"]])
def test_a_multirun_of_too_many_jobs_is_refused_before_it_is_expanded(sweep):
    with pytest.raises(InputError, match="at most 1000 jobs"):
        compose_all(sweep, multirun=True)


def test_a_recipe_gives_way_to_the_command_line():
    found = settings("recipe=llama-70b")
    assert (found.tensor_parallel, found.verifier.format, found.data.hub.test) == (4, "qwen", "test")
    found = settings("recipe=llama-70b", "model=smollm2-135m", "verifier=none", "search=best_of_n", "budget=9")
    assert (found.model_name, found.verifier.uri, found.search_name, found.budget) == (
        "smollm2-135m",
        None,
        "best_of_n",
        9,
    )


@pytest.mark.parametrize(
    "override",
    [
        "kv.bus={}",
        "verifier.kv.bus={}",
        "schedule.jobs.weekly-retraining.overrides=['kv.bus={}']",
        """schedule.jobs.weekly-retraining.overrides=["kv={{bus:'{}'}}"]""",
    ],
)
def test_the_credentials_of_the_bus_leave_the_config_for_the_environment(override, monkeypatch):
    monkeypatch.setenv("BRANCHWISE_BUS_AUTH", "")
    (config,) = compose_all([override.format("redis://me:s3cr@t@cache:6379/1")])
    assert "redis://cache:6379/1" in to_yaml(config)
    assert "s3cr" not in to_yaml(config)
    assert os.environ["BRANCHWISE_BUS_AUTH"] == "me:s3cr@t"


def test_the_password_of_one_bus_is_not_sent_to_another():
    with pytest.raises(InputError, match="different credentials"):
        compose_all(["kv.bus=redis://:s3cr@a", "verifier.kv.bus=redis://b"])


def test_a_stored_config_takes_the_defaults_of_later_settings_and_one_from_a_later_release_is_refused(tmp_path):
    config = versioned(asdict(expected := settings("search=mcts", "prompt=boxed", "serve.port=9")))
    del config["plan"], config["reuse"], config["serve"]["queue"]
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    assert settings(folder=tmp_path, name="config") == expected
    (tmp_path / "config.yaml").write_text(to_yaml(config | {"format_version": 3}))
    with pytest.raises(InputError, match="format 3"):
        settings(folder=tmp_path, name="config")


def test_a_users_own_group_is_found(tmp_path):
    (tmp_path / "prompt").mkdir()
    (tmp_path / "prompt/mine.yaml").write_text("system: Be brief.")
    assert settings("prompt=mine", folder=tmp_path).prompt.system == "Be brief."


def test_a_saved_config_composes_to_itself_and_its_text_stays_text(tmp_path):
    config = asdict(settings("search=mcts"))
    config["prompt"]["system"] = r"Pay ${oc.env:HOME} or \${5}."
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    assert asdict(settings(folder=tmp_path, name="config")) == config


def test_a_sweep_adds_to_a_runs_name_only_the_settings_that_it_lacks():
    jobs = [settings("verifier=none"), settings("verifier=confidence", "seed=1")]
    assert sweep._labels(jobs) == ["#0 seed=0", "#1 seed=1"]
    assert sweep._labels([settings("prompt=small"), settings("prompt=boxed")]) == ["#0 prompt=small", "#1 prompt=boxed"]
    jobs = [settings("prompt=small"), settings("prompt=small", "prompt.max_steps=3")]
    assert sweep._labels(jobs) == ["#0 prompt.max_steps=20", "#1 prompt.max_steps=3"]


def test_a_users_verifier_gets_the_settings_that_name_a_server():
    target = "branchwise.engine.Confidence"
    own = settings(f"verifier._target_={target}", "verifier.url=http://localhost:1", "+verifier.api=v2")
    for each in (own, Settings.parse(asdict(own))):  # as a worker reads it
        assert each.verifier.own_sections == [{"_target_": target, "url": "http://localhost:1", "api": "v2"}]


def test_garbage_made_while_a_command_starts_is_collected():
    class Cycle:
        def __init__(self):
            self.itself = self

    usual = gc.get_threshold()
    try:
        with importing():
            made = [weakref.ref(Cycle()) for _ in range(300_000)]
    finally:
        gc.unfreeze()
    assert (made[0](), gc.get_threshold()) == (None, usual)
