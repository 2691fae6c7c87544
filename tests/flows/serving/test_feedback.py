"""Serve, take feedback, retrain from the record, and swap."""

import stat

import pytest

from branchwise.flows.cli import main
from branchwise.flows.config.compose import compose_all
from branchwise.flows.export import export
from branchwise.flows.process.home import home
from branchwise.flows.schedule import jobs
from branchwise.flows.tracking.registry import resolve
from support.coin import copier_problems, save_copier
from support.labels import write_rows
from support.models import tiny_tokenizer
from support.servers import Server, chat, under_load
from support.waiting import free_port

pytestmark = pytest.mark.process


def test_a_verifier_learns_from_feedback_and_replaces_the_served_one_under_load(tmp_path):
    server, golds = Server(home(), free_port()), {row["question"]: row["answer"] for row in copier_problems(120)}
    problems = write_rows(tmp_path / "problems.jsonl", copier_problems(240)[120:])
    port, record = f"serve.port={server.port}", home() / f"traffic/{server.port}"
    common = [
        f"model.name={save_copier(tmp_path / 'copier')}",
        "prompt=small",
        "task=math",
        "prompt.system=null",
        "prompt.examples=[]",
        port,
    ]
    common += ["prompt.max_tokens=8", f"data.path={problems}", "data.limit=null", "search=best_of_n", "budget=24"]
    common += ["vote=best", "serve.record=true", "serve.keep_temperature=true"]

    def answers():
        return [server.post(chat(question, temperature=0)).json() for question in golds]

    try:
        main(["deploy", *common, f"output={tmp_path / 'first'}"])
        before = answers()
        assert {reply["choices"][0]["message"]["content"][0] for reply in before} == {"+", "$"}
        for number, (reply, gold) in enumerate(zip(before, golds.values(), strict=True)):
            given = {"answer": int(gold)} if number % 2 else {"correct": int(reply["search"]["answer"]) == int(gold)}
            labelled = server.post({"id": reply["id"], **given}, "feedback").json()
            assert labelled["right_solutions"] + labelled["wrong_solutions"] > 0
        refused = [
            {"id": "unknown", "correct": True},
            {"id": before[0]["id"], "index": 1, "correct": True},
            {"id": "a"},
            {"id": before[0]["id"], "answer": "n/a"},
        ]
        assert [server.post(body, "feedback").status_code for body in refused] == [404, 404, 400, 400]
        blank = server.post({"model": "branchwise", "prompt": tiny_tokenizer().encode(" ")}, "completions").json()
        assert server.post({"id": blank["id"], "correct": True}, "feedback").status_code == 200
        assert {stat.S_IMODE(path.stat().st_mode) for path in (record, *record.iterdir())} == {0o700, 0o600}

        rows = list(export(str(record), "kto"))  # which has no row for the raw prompt
        assert {row["prompt"][0]["content"] for row in rows} == golds.keys()
        for row in rows:
            assert row["label"] == (row["completion"][0]["content"][1:] == golds[row["prompt"][0]["content"]])

        training = ["verifier=head", f"labels.path={record}", "gate.fraction=0.5", "registry.name=traffic"]
        jobs.save_job("weekly", compose_all([*common, *training, "deploy.on_promotion=true"])[0], None)
        with under_load(server) as replies:
            jobs.retraining("weekly")
            after = answers()
        assert replies.keys() == {(200, "confidence"), (200, resolve("models:/traffic@champion").uri)}
        right = [int(reply["search"]["answer"]) == int(gold) for reply, gold in zip(after, golds.values(), strict=True)]
        assert sum(right) > 0.85 * len(right)  # a sample picked blindly is right 5 times in 8
        assert not (resolve("models:/traffic@champion").folder() / "gate.jsonl").exists()
        assert server.post({"id": before[0]["id"], "answer": "1"}, "feedback").status_code == 200
    finally:
        main(["deploy", "stop", port])
