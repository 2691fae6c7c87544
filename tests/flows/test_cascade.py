"""A small model that is right when its head is sure, before a larger one that is always right."""

import json

import pytest
import torch
import transformers

from branchwise.flows.cli import main
from branchwise.flows.config.compose import compose_all
from branchwise.flows.config.settings import Settings
from branchwise.flows.resources.models import load_engine
from branchwise.flows.resources.stages import earlier_stages
from support.coin import save_coin, save_coin_head
from support.labels import write_rows
from support.servers import chat, serving

PROMPT = ["prompt.system=null", "prompt.examples=[]", "prompt.max_tokens=8", "search=best_of_n", "search.n=1"]
QUESTIONS = [f"Toss {letter}" for letter in "abcdefghijklmnop"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cascade")
    coin, sure = save_coin(folder / "coin"), save_coin(folder / "sure")
    model = transformers.AutoModelForCausalLM.from_pretrained(sure)
    with torch.no_grad():
        model.lm_head.weight[transformers.AutoTokenizer.from_pretrained(sure).convert_tokens_to_ids("2")] = 0
    model.save_pretrained(sure)
    return coin, save_coin_head(folder / "head", coin, "1"), sure


def cascade(models, threshold="null", first=None):
    coin, head, sure = models
    first = first or f"'model.name={coin}','verifier.uri={head}'"
    stages = f"small:{{overrides:[{first}],threshold:{threshold}}},large:{{overrides:[]}}"
    return [f"model.name={sure}", *PROMPT, f"+cascade.stages={{{stages}}}"]


def test_solve_goes_on_only_when_the_first_stage_is_unsure_and_counts_both(models, capsys):
    endings = set()
    for question in QUESTIONS[:6]:
        main(["solve", question, *cascade(models, 0.5)])
        _, answer, stage, usage = capsys.readouterr().out.splitlines()[-4:]
        endings.add((answer, stage, usage.split(", ")[1].split()[0]))
    assert endings == {("Answer: 1", "Stage: small", "2"), ("Answer: 1", "Stage: large", "4")}


def test_stages_with_the_same_model_share_it(models):
    coin, head, _ = models
    settings = Settings.parse(compose_all(cascade((coin, head, coin), 0.5))[0])
    generator = load_engine(settings).generator
    assert earlier_stages(settings, generator)[0].engine.generator is generator


def stages(*overrides):
    return Settings.parse(compose_all(overrides)[0]).stages.values()


@pytest.mark.parametrize("verifier", ["verifier=builtin", "verifier.uri=builtin"])
@pytest.mark.parametrize("prompt", ["prompt=small", "prompt=thinking"])
def test_think_when_unsure_scores_a_reply_with_no_thought_by_the_commands_verifier(tiny, prompt, verifier):
    direct, thinking = stages(f"model.name={tiny}", "cascade=think-when-unsure", prompt, verifier)
    assert (direct.prompt.thinking, thinking.prompt.thinking, direct.model) == (False, True, thinking.model)
    assert (direct.verifier.uri, thinking.verifier.stored) == ("builtin", False)


def test_small_first_gives_each_model_its_own_head():
    small, large = stages("cascade=small-first", "model=smollm2-1.7b")
    assert (small.registered_name, large.model_name) == ("smollm2-360m-head", "smollm2-1.7b")


def test_a_cascade_that_cannot_work_is_refused_before_any_model_is_loaded(models, monkeypatch):
    monkeypatch.setattr("branchwise.flows.resources.stages.rank_memory", lambda *_: 400_000)
    monkeypatch.setattr("branchwise.flows.cli.solve.load_engine", None)
    refused = {
        "Set cascade.stages.small.threshold": cascade(models),
        "no calibrated verifier": cascade(models, 0.5, "'verifier=confidence'"),
        "changes seed, which all stages share": cascade(models, 0.5, "'seed=1'"),
        "GiB together": cascade(models, 0.5),
    }
    for message, overrides in refused.items():
        with pytest.raises(SystemExit, match=message):
            main(["solve", "?", *overrides])


@pytest.mark.process
def test_an_evaluation_chooses_the_threshold_and_a_gateway_gives_the_same_answers(models, tmp_path, capsys):
    problems = write_rows(tmp_path / "ones.jsonl", [{"question": text, "answer": "1"} for text in QUESTIONS])
    main(["evaluate", *cascade(models), f"data.path={problems}", f"output={tmp_path / 'out'}"])
    summary, small = (json.loads((tmp_path / name / "summary.json").read_text()) for name in ("out", "out/stage-small"))
    right = round(small["accuracy"] * 16)
    assert 0 < right < 16
    assert (summary["accuracy"], summary["answered_by"]) == (1, {"small": right, "large": 16 - right})
    assert summary["generated_tokens"] == 2 * 16 + 2 * (16 - right)
    assert [point["value"] for point in summary["curve"]] == [small["accuracy"], 1, 1]
    assert summary["cross_validated_accuracy"] == 1
    assert all(text in (tmp_path / "out/report.html").read_text() for text in ("by threshold", "Cross-validated"))
    printed = capsys.readouterr().out  # every gold answer is 1, so nothing beats the constant answer
    assert ("Cross-validated accuracy: 100.0%" in printed, "not recommended" in printed) == (True, True)
    main(["compare", str(tmp_path / "out/stage-large"), str(tmp_path / "out")])

    rows = map(json.loads, (tmp_path / "out/predictions.jsonl").read_text().splitlines())
    with serving(tmp_path, models[2], *cascade(models, summary["suggested_threshold"])) as server:
        replies = [server.post(chat(question)).json() for question in QUESTIONS]
        bounded = [server.post(chat(question, max_completion_tokens=3)).json()["usage"] for question in QUESTIONS]
    assert {usage["completion_tokens"] for usage in bounded} == {2, 3}  # the second stage gets what is left
    assert [(reply["search"]["stage"], reply["usage"]["completion_tokens"]) for reply in replies] == [
        (row["stage"], row["generated_tokens"]) for row in rows
    ]
