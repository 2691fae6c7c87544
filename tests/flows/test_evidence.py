"""Whole flows on a model that answers 1 or 2 at random, with a head that was trained on some of the problems."""

import json
from dataclasses import replace

import pytest

from branchwise.engine.problem import family
from branchwise.engine.verifiers.card import Card
from branchwise.flows.cli import main
from support.coin import save_coin, save_coin_head
from support.labels import write_rows
from support.reports import read_rows

pytestmark = pytest.mark.process

QUESTIONS = [f"Toss {letter}" for letter in "bcdefghjklmn"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evidence")
    head = save_coin_head(folder / "head", save_coin(folder / "coin"), "1")
    replace(Card.find(head), trained_on=tuple(map(family, QUESTIONS[:5]))).save(head)
    write_rows(folder / "ones.jsonl", [{"question": text, "answer": "1"} for text in QUESTIONS])
    return folder


@pytest.fixture
def evaluate(folder, tmp_path):
    def call(output, *overrides, command="evaluate"):
        prompt = ["prompt=small", "task=math", "prompt.system=null", "prompt.examples=[]", "prompt.max_tokens=8"]
        given = [
            f"model.name={folder / 'coin'}",
            f"data.path={folder / 'ones.jsonl'}",
            "search=best_of_n",
            "search.n=4",
        ]
        main([command, *prompt, *given, f"output={tmp_path / output}", *overrides])
        return json.loads((tmp_path / output / "summary.json").read_text())

    return call


def counts(summary):
    return summary["problems"], summary["left_out_problems"], summary["problems_seen_in_training"]


def test_trained_on_problems_count_only_when_asked_for_and_compare_pairs_the_rest(evaluate, folder, tmp_path, capsys):
    head, note = f"verifier.uri={folder / 'head'}", "Left out 5 of 12 problems"
    with pytest.raises(SystemExit, match="trained on all 5 of these"):
        evaluate("all", "verifier=head", head, "data.limit=5")
    assert counts(evaluate("all", "verifier=head", head, "data.split=all")) == (12, 0, 5)
    assert "trained on 5 of these" in capsys.readouterr().out
    assert counts(evaluate("unseen", "verifier=head", head)) == (7, 5, 0)
    assert [row["question"] for row in read_rows(tmp_path / "unseen/predictions.jsonl")] == QUESTIONS[5:]
    assert (note in capsys.readouterr().out, note in (tmp_path / "unseen/report.html").read_text()) == (True, True)

    main(["compare", str(tmp_path / "all"), str(tmp_path / "unseen")])
    printed = capsys.readouterr().out
    assert (note in printed, "on these 7 problems" in printed, "flatters" in printed) == (True, True, False)


def test_a_sweep_is_on_the_same_problems_and_recommends_no_constant_answer(evaluate, folder, tmp_path, capsys):
    other = save_coin_head(tmp_path / "other", str(folder / "coin"), "2")
    sweep = evaluate("out", "-m", "verifier=head", f"verifier.uri={folder / 'head'},{other}", "vote=best")
    parts = [json.loads((tmp_path / f"out/{number}/summary.json").read_text()) for number in (0, 1)]
    assert [(*counts(part), part["constant_accuracy"]) for part in parts] == [(7, 5, 0, 1)] * 2
    assert parts[0]["accuracy"] > 0.8
    printed = capsys.readouterr().out
    assert (sweep["best"], "No run is recommended" in printed, "deploy" in printed) == (None, True, False)


def test_a_pipeline_whose_release_is_refused_still_reports_and_recommends_nothing(evaluate, folder, capsys):
    head = "verifier=head", f"verifier.uri={folder / 'head'}"
    summary = evaluate("out", *head, "pipeline.deploy=true", "data.test_fraction=0.99", command="pipeline")
    assert {name: counts(row) for name, row in summary["evaluations"].items()} == dict.fromkeys(
        ("greedy", "majority", "head"), (7, 5, 0)
    )
    assert (summary["best"], "constant" in summary["deploy_refused"]) == (None, True)
    assert "The release was refused" in capsys.readouterr().out
