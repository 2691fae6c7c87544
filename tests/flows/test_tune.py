"""`tune`, on a model whose greedy answer is a guess, and whose right answers a head can learn to tell."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest

from branchwise.engine import Engine, Greedy, InputError, Prompt, Strategy
from branchwise.engine.journal import Journal
from branchwise.engine.tuning.sampler import Sampler
from branchwise.engine.verifiers.card import Card
from branchwise.flows import api
from branchwise.flows.cli import main
from branchwise.flows.config.checks import check_servable
from branchwise.flows.config.compose import compose_all, to_yaml, versioned
from branchwise.flows.config.schedule import ScheduledJob
from branchwise.flows.config.settings import Settings
from branchwise.flows.runs.prefect_api import connect
from branchwise.flows.schedule import jobs
from branchwise.flows.schedule.runner import _check
from branchwise.flows.tracking.lookup import search_runs
from branchwise.flows.tracking.tracker import client
from branchwise.flows.tune.plan import prepare
from support.coin import copier_problems, save_coin, save_copier
from support.labels import write_rows
from support.mock_server import mock_server
from support.models import tiny_tokenizer

PLAIN = "task=math", "prompt.system=null", "prompt.examples=[]", "prompt.max_tokens=8", "prompt.cue=false"
SYSTEM = "${oc.env:HOME}"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tune")
    problems = write_rows(folder / "problems.jsonl", copier_problems(80))
    return save_copier(folder / "copier", guesses=1 / 32), save_coin(folder / "coin"), problems


def plan_of(*overrides):
    return prepare(Settings.parse(compose_all(overrides)[0], "tune"))


def test_a_stopped_run_resumes_and_leaves_a_config_with_its_head_for_evaluate(files, tmp_path, monkeypatch, capsys):
    copier, coin, problems = files
    command = [f"data.path={problems}", f"tune.models=[{coin}, {copier}]", f"output={tmp_path / 'run'}", *PLAIN]
    command += [f"prompt.system='\\{SYSTEM}'"]
    command += ["choose.max_tokens=13", "tune.max_tokens=4000", "tune.problems=40", "tune.verifiers=[head]"]
    sample, asked = Sampler.sample, []

    async def stopping(self, problem, after, budget, greedy):
        asked.append((self._engine.generator.name, problem["id"], greedy))
        if stop and sum(not each[2] for each in asked) == 15:
            raise InputError("Stopped.")
        return await sample(self, problem, after, budget, greedy)

    monkeypatch.setattr(Sampler, "sample", stopping)
    stop = True
    with pytest.raises(SystemExit, match="Stopped"):
        main(["tune", *command])
    stop, before, asked = False, set(asked), []
    main(["tune", *command])
    assert not [each for each in asked if each in before and each[2]]

    run = tmp_path / "run"
    summary = json.loads((run / "summary.json").read_text())
    pick, greedy, majority = (summary["evaluations"][role] for role in (summary["best"], "greedy", "majority"))
    assert pick["accuracy"] > max(greedy["accuracy"], majority["accuracy"])
    assert pick["generated_tokens"] <= 13 * pick["problems"]
    assert (pick["left_out_problems"], pick["problems_seen_in_training"]) == (0, 0)
    pooled = 0
    for path in run.glob("pools/*/*.db"):
        with Journal(path) as journal:
            pooled += sum(len(each["tokens"]) for entry, _ in journal.entries() for each in entry["solutions"])
    assert pooled + pick["generated_tokens"] <= summary["sampled_tokens"] <= 4000

    verdict = f"Use {pick['label']}."
    assert "a fitted head" in verdict
    assert verdict in " ".join(capsys.readouterr().out.split())
    assert f"<h2><bdi>{verdict}" in (run / "report.html").read_text()
    note = client().get_run(summary["mlflow_run_id"]).data.tags["mlflow.note.content"]
    assert " ".join(note.split()).startswith(f"{verdict} The limit is 13 tokens a problem.")
    assert "The frontier, on 40 training problems" in note
    assert client().get_run(pick["mlflow_run_id"]).data.tags["mlflow.parentRunId"] == summary["mlflow_run_id"]

    best = Settings.parse(compose_all([], folder=run, name="best")[0], "serve")
    check_servable(best)
    card = Card.find(Path(best.verifier.uri))
    assert (best.prompt.system, card.prompt["system"], card.task) == (SYSTEM, SYSTEM, best.task)
    main(["evaluate", "--config-dir", str(run), "--config-name", "best", f"output={tmp_path / 'again'}"])
    again = json.loads((tmp_path / "again/summary.json").read_text())
    assert (again["accuracy"], again["generated_tokens"]) == (pick["accuracy"], pick["generated_tokens"])

    with pytest.raises(SystemExit, match="holds a run with another limit"):
        main(["tune", *command, "choose.max_tokens=5"])


def test_a_cascade_is_confirmed_and_can_be_served(files, tmp_path):
    _, coin, problems = files
    large = save_copier(tmp_path / "large", intermediate_size=8192)
    own = [f"data.path={problems}", *PLAIN, "search=greedy", "verifier._target_=support.tuning.KnowsCopies"]
    engine = Engine.load(str(large), Prompt(max_tokens=8))
    limit = 0.5 * engine.solve(copier_problems(1)[0]["question"], Strategy(Greedy())).usage.flops / 1e9
    summary = api.tune([*own, f"tune.models=[{coin},{large}]", f"choose.max_gflop={limit}", f"output={tmp_path / 'o'}"])
    pick = summary["evaluations"][summary["best"]]
    assert (pick["accuracy"], pick["thresholds"]) == (1, [0.9])
    assert min(pick["answered_by"].values()) > 0
    check_servable(best := Settings.parse(compose_all([], folder=tmp_path / "o", name="best")[0], "serve"))
    assert ([each.model_name for each in best.stages.values()], best.cascade.thresholds) == (["coin", "large"], [0.9])


def test_a_scheduled_job_tunes_a_served_model_and_recommends_no_constant_answer(files, tiny):
    with mock_server(tiny_tokenizer(), tiny, ["It is\n4"], "sglang") as mock:
        model = f"tune.models=[{{name:'{tiny}',url:'{mock.url}'}}]"
        config = compose_all([f"data.path={files[2]}", "data.limit=8", *PLAIN, model, "verifier=head"])[0]
        _check("tuning", ScheduledJob("tune", "0 3 1 * *"), config)
        jobs.save_job("tuning", config, None)
        connect()
        jobs.tuning("tuning")
    (run,) = search_runs("tags.schedule = 'tuning' AND tags.command = 'tune'")
    assert run.data.tags["mlflow.note.content"].startswith("    Nothing is shown to beat the constant answer")
    assert "best.yaml" not in [each.path for each in client().list_artifacts(run.info.run_id)]


@pytest.mark.parametrize(
    ("given", "names"),
    [
        ("[a/b,c]", ["a/b", "c"]),
        ("[smollm2-135m, ~/my models/é(1)]", ["HuggingFaceTB/SmolLM2-135M-Instruct", "~/my models/é(1)"]),
        ("a/b,7", ["a/b", "7"]),
        ("[a,{name:b,url:'http://127.0.0.1:1/v1'}]", ["a", "b"]),
    ],
)
def test_models_are_read_as_people_type_them(given, names):
    assert [each["name"] for each in compose_all([f"tune.models={given}"])[0]["tune"]["models"]] == names


def test_each_prompt_that_suits_the_task_keeps_what_the_user_set(files):
    copier, _, problems = files
    own = f"model.name={copier}", f"data.path={problems}", "task=math"
    setups = plan_of(*own, "prompt.max_tokens=50", "sampling.temperature=0.3").setups
    assert list(setups) == ["copier-small", "copier-boxed"]
    assert {(each.prompt.max_tokens, each.sampling.temperature) for each in setups.values()} == {(50, 0.3)}
    assert list(plan_of(*own, "prompt=chat").setups) == ["copier-chat"]


def test_both_sides_of_a_sorted_file_are_drawn_at_random(tiny, tmp_path):
    words = [a + b + c for a in "abcdefgh" for b in "abcde" for c in "abcde"]
    rows = [{"question": f"Is {word}x good?", "answer": "yes" if at < 100 else "no"} for at, word in enumerate(words)]
    plan = plan_of(f"model.name={tiny}", f"data.path={write_rows(tmp_path / 'sorted.jsonl', rows)}", "data.limit=16")
    assert {each.answer for each in plan.training} == {each.answer for each in plan.test} == {"yes", "no"}


def test_a_stored_config_plans_the_same_and_takes_new_settings(files, tmp_path):
    first = plan_of(f"model.name={files[0]}", f"data.path={files[2]}", "task=math")
    (tmp_path / "config.yaml").write_text(to_yaml(versioned(asdict(first.settings))))

    def again(*overrides):
        return prepare(Settings.parse(compose_all(overrides, folder=tmp_path, name="config")[0], "tune"))

    assert again().setups == first.setups
    plan = again("budget=77", "prompt.max_tokens=50", "sampling.temperature=0.3")
    assert list(plan.setups) == list(first.setups)
    assert (
        {(own.budget, own.prompt.max_tokens, own.sampling.temperature) for own in plan.setups.values()}
        == {(plan.rules.most_budget, 50, 0.3)}
        == {(77, 50, 0.3)}
    )


def test_thinking_is_tried_at_the_temperature_of_its_preset(files):
    own = f"model.name={files[0]}", f"data.path={files[2]}", "task=math", "tune.prompts=[thinking]"
    (tuned,) = plan_of(*own).setups.values()
    assert tuned.sampling == Settings.parse(compose_all([*own, "prompt=thinking"])[0]).sampling


def test_a_built_in_head_is_given_where_its_prompt_fits_and_it_has_not_seen_the_problems(files):
    plan = plan_of(f"data.path={files[2]}", "task=math", "model=smollm2-360m")
    given = {name: own.verifier.uri for name, own in plan.setups.items()}
    assert given == {"smollm2-360m-small": "builtin", "smollm2-360m-boxed": None}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["search=beam"], "searches of whole solutions"),
        (["data.split=all"], "Leave data.split unset"),
        (["prompt=small", "tune.prompts=[boxed]"], "Leave out one of the two"),
        (["model.url=http://127.0.0.1:1/v1", "choose.max_gflop=5"], "FLOPs are not known"),
    ],
)
def test_what_cannot_be_tuned_is_refused_before_any_work(tiny, overrides, message):
    with pytest.raises(InputError, match=message):
        plan_of(f"model.name={tiny}", *overrides)
