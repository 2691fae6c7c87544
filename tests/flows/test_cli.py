import subprocess
import sys
from pkgutil import resolve_name

import pytest
import yaml

from branchwise.flows.cli import main
from branchwise.flows.process.console import plain


def test_flags_may_stand_between_overrides(capsys):
    main(["evaluate", "budget=77", "--cfg", "job", "seed=5"])
    assert "budget: 77\nseed: 5\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "kind"),
    [(["schedule"], "head"), (["schedule", "verifier=prm"], "prm"), (["pipeline", "recipe=qwen-math500"], "prm")],
)
def test_a_commands_own_verifier_gives_way_to_the_users_choice(capsys, words, kind):
    main([*words, "--cfg", "job"])
    config = yaml.safe_load(capsys.readouterr().out)
    assert config["verifier"]["kind"] == kind
    assert not any(job["overrides"] for job in config["schedule"]["jobs"].values())


def test_a_models_text_cannot_drive_the_terminal():
    assert plain("a\x1b[2J\rb\n") == "a\\x1b[2J\\rb\n"


def test_help_and_the_engine_import_no_orchestration(tiny):
    program = f"""
import sys
import branchwise.flows.cli.app
from branchwise.engine import Choice, Task  # as `grade` finds its task
assert not {{"torch", "hydra"}} & set(sys.modules)
from branchwise.engine import Engine, Greedy, Prompt, Strategy
assert Engine.load({tiny!r}, Prompt()).solve("Why?", Strategy(Greedy(), budget=5)).usage.generated_tokens == 5
assert not {{"prefect", "mlflow", "hydra", "deepspeed"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_missing_verifier_is_found_before_prefect_or_mlflow_is_imported(tiny, tmp_path):
    words = ["evaluate", f"model.name={tiny}", f"verifier.uri={tmp_path / 'nothing'}"]
    command = [sys.executable, "-X", "importtime", "-m", "branchwise.flows", *words]
    *imports, message = subprocess.run(command, capture_output=True, text=True, check=False).stderr.splitlines()
    assert "nothing does not exist" in message
    assert {"torch", "prefect", "mlflow"} & {line.split()[-1] for line in imports} == {"torch"}


@pytest.mark.parametrize(
    ("module", "unused"),
    [
        ("schedule.deployments", {"torch"}),
        ("cli.inspect", {"torch", "prefect"}),
        ("cli.export", {"torch", "mlflow", "prefect", "hydra"}),
        ("cli.compare", {"mlflow", "prefect"}),
    ],
)
def test_a_command_does_not_import_the_libraries_that_it_has_no_use_for(module, unused):
    program = f"import sys, branchwise.flows.{module}; assert not {unused} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["evaluate", "data.path=nothing.jsonl"], "nothing.jsonl does not exist"),
        (["evaluate", "kv.pages=2"], "Set kv.pages="),
        (["evaluate", "verifier=head"], "Run `branchwise train-prm`"),
        (["evaluate", "verifier.uri=models:/a/b"], "Write models:/NAME@ALIAS"),
        (["pipeline", "kv.pages=2"], "Set kv.pages="),
        (["pipeline", "verifier=orm", "search=beam"], "search=best_of_n"),
        (["train-prm", "verifier=confidence"], "nothing to train"),
        (["train-prm", "labels.test=[nothing.jsonl]"], "nothing.jsonl does not exist"),
        (["train-prm", "labels.test=[a.jsonl,a.csv]"], "Rename one"),
        (["train-prm", "train.layers=[9]"], "train.layers must be from 1 to 2"),
        (["bench", "model.name=./nothing"], "does not exist"),
        (["rollback"], "No verifier is registered"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_mistake_ends_the_command_before_any_run_starts(small, tmp_path, arguments, message):
    with pytest.raises(SystemExit, match=message):
        main([arguments[0], *small, f"output={tmp_path / 'out'}", *arguments[1:]])
    assert not (tmp_path / "out").exists()


@pytest.mark.model
def test_solve_prints_scored_steps_the_answer_and_the_usage(capsys):
    main(["solve", "Ann has 3 pears and buys 4 more for ${5}. How many pears?", "model=smollm2-135m", "search=greedy"])
    *steps, _, answer, usage = capsys.readouterr().out.splitlines()
    assert 0 < float(steps[0].split()[0]) < 1
    assert answer.removeprefix("Answer: ") in steps[-1]
    assert "generated" in usage


@pytest.mark.parametrize(
    "name",
    ["flows.schedule.jobs:evaluation", "flows.schedule.jobs:retraining", "flows.cli:main"],
)
def test_names_that_are_stored_outside_the_code_still_import(name):
    assert callable(resolve_name(f"branchwise.{name}"))
