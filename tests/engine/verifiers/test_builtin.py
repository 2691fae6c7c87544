import json
from dataclasses import replace
from pathlib import Path

import pytest

from branchwise.engine import InputError, load_verifier
from branchwise.engine.data.dataset import DataConfig
from branchwise.engine.problem import family
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.verifiers import builtin
from branchwise.flows.cli import main
from branchwise.flows.config.compose import compose_all
from branchwise.flows.config.settings import Settings
from branchwise.flows.config.validation import validate
from branchwise.flows.resources.verifiers import locate_verifier
from support.coin import save_coin, save_coin_head
from support.labels import write_rows

SHIPPED = {
    "olmo-2-1b": Prompt.preset("boxed"),
    "smollm2-360m": replace(Prompt.preset("small"), max_step_tokens=64, max_steps=12, max_tokens=192),
    "smollm2-1.7b": Prompt.preset("small"),
    "smollm3-3b": Prompt.preset("small"),
}


@pytest.mark.parametrize("model", SHIPPED)
def test_a_head_ships_for_the_preset_and_never_saw_the_builtin_test_problems(model):
    head = load_verifier(builtin.builtin_head(compose_all([f"model={model}"])[0]["model"]["name"]))
    assert head.card.outputs == 2
    assert head.threshold >= 0.65
    assert head.card.task == {"_target_": "branchwise.engine.Math"}
    assert validate(Prompt, head.card.prompt, "prompt") == SHIPPED[model]
    assert not head.trained_on & {family(problem.question) for problem in DataConfig().load("test", 500)}


@pytest.mark.parametrize("override", ["verifier.uri=builtin", "verifier=builtin"])
def test_a_run_records_the_head_by_a_name_that_holds_on_another_machine(override):
    assert locate_verifier(Settings.parse(compose_all(["model=smollm2-360m", override])[0])).uri == "builtin"


def test_a_copy_of_the_generator_finds_its_head(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(builtin, "FOLDER", tmp_path / "heads")
    head = save_coin_head(tmp_path / "heads/coin", save_coin(tmp_path / "coin"), "1")
    assert builtin.builtin_head(str(Path(tmp_path / "coin").rename(tmp_path / "copy"))) == head
    with pytest.raises(InputError, match="only for model=coin"):
        builtin.builtin_head(str(tiny))


def test_another_model_is_told_which_have_a_head():
    with pytest.raises(SystemExit, match=f"only for model={', '.join(sorted(SHIPPED))}. .*train-prm"):
        main(["solve", "Why?", "model=smollm2-135m", "verifier.uri=builtin"])


@pytest.mark.model
def test_the_shipped_head_finds_a_wrong_step(tmp_path, capsys):
    question, first = "Ann has 3 bags of 4 pears and eats 5. How many are left?", "Ann has 3 * 4 = 12 pears."
    rows = [
        {"prompt": question, "completions": [first, f"She has 12 {sign} 5 = {left} pears left."], "labels": [True, ok]}
        for sign, left, ok in [("-", 7, True), ("*", 60, False)]
    ]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    main(["score", str(path), "model=smollm2-360m", "verifier.uri=builtin", "model.quantize=int8"])
    right, wrong = map(json.loads, capsys.readouterr().out.splitlines())
    assert right["step_scores"][0] == wrong["step_scores"][0]
    assert wrong["step_scores"][1] < min(right["step_scores"])
    assert wrong["score"] < right["score"]


@pytest.mark.model
def test_the_default_models_head_finds_the_first_error_in_another_style(tmp_path, capsys):
    question = "Ann has 3 bags of 4 pears and eats 5. How many are left?"
    first = "**Step 1.** We begin with the total, which is bags times pears per bag: \\( 3 \\times 4 = 12 \\)."
    second = "**Step 2.** Now we account for the pears that she eats, which leaves \\( 12 {} \\) pears."
    rows = [
        {"prompt": question, "completions": [first, second.format(rest)], "labels": [True, right]}
        for rest, right in [("- 5 = 7", True), ("\\times 5 = 60", False)]
    ]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    main(["score", str(path), "verifier=builtin", "model.quantize=int8", "kv.memory_gb=0.5"])
    assert [json.loads(line)["first_error"] for line in capsys.readouterr().out.splitlines()] == [None, 1]
