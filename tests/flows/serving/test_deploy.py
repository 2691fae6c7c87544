"""The weekly chain, into a deployment under load."""

import json
import os
import socket
from dataclasses import replace

import httpx
import psutil
import pytest

from branchwise.engine.verifiers.card import Card
from branchwise.flows.cli import main
from branchwise.flows.config.compose import compose_all
from branchwise.flows.process.home import home
from branchwise.flows.schedule import jobs
from branchwise.flows.tracking.registry import resolve
from branchwise.flows.tracking.tracker import client
from support.coin import copier_problems, save_copier, save_copier_head
from support.labels import write_rows
from support.reward_models import save_trl
from support.servers import Server, under_load
from support.waiting import free_port, until

pytestmark = pytest.mark.process


def no_gateway_runs():
    own = [each.info for each in psutil.process_iter(["ppid", "cmdline"]) if each.info["ppid"] == os.getpid()]
    return not any("branchwise.flows.resources.gateway_main" in (child["cmdline"] or []) for child in own)


@pytest.mark.timeout(900)
def test_retraining_ends_in_a_swap_that_drops_no_request_and_a_broken_verifier_is_refused(
    tmp_path, tiny, capsys, monkeypatch
):
    model, server = save_copier(tmp_path / "copier"), Server(home(), free_port())
    good, broken = (str(save_copier_head(tmp_path / name, model, mark)) for name, mark in [("good", "+"), ("bad", "$")])
    replace(Card.find(tmp_path / "good"), threshold=0.65).save(tmp_path / "good")
    problems = write_rows(tmp_path / "problems.jsonl", copier_problems(120))
    port, prompt = f"serve.port={server.port}", ["prompt.system=null", "prompt.examples=[]", "prompt.max_tokens=8"]
    common = [f"model.name={model}", "prompt=small", "task=math", *prompt, f"data.path={problems}", "data.limit=null"]
    common += ["search=best_of_n", "budget=24", "vote=best", "deploy.summary_seconds=1", port]

    def run(command, output, *overrides):
        main([command, *common, f"output={tmp_path / output}", *overrides])
        return json.loads((tmp_path / output / "summary.json").read_text())

    def status(action="status"):
        capsys.readouterr()
        main(["deploy", action, port])
        fields = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines())
        return fields["verifier"], dict(pair.split() for pair in fields["processes"].split(", "))

    try:
        first = run("deploy", "first", f"verifier.uri={good}")
        assert (first["deployed"], first["canary_accuracy"]) == (True, 1)
        _, before = status()
        scored = server.post({"question": "Copy 1", "steps": ["+1\n", "$2"]}, "score").json()
        assert (scored["threshold"], scored["first_error"]) == (0.65, 0)
        with pytest.raises(SystemExit, match="a deployment that has ended"):
            run("deploy", "first", f"verifier.uri={good}")
        with monkeypatch.context() as patch:
            patch.setenv("BRANCHWISE_API_KEY", "a-key-that-would-guard-nothing")
            with pytest.raises(SystemExit, match="was not started with the key"):
                run("deploy", "keyed", f"verifier.uri={good}")
        with under_load(server) as replies:
            with pytest.raises(SystemExit, match=r"refused.*loses \d+ canaries"):
                run("deploy", "broken", f"verifier.uri={broken}")
            ones = write_rows(tmp_path / "ones.jsonl", [row | {"answer": "1"} for row in copier_problems(16)])
            with pytest.raises(SystemExit, match="no better than a constant answer"):
                run("deploy", "constant", f"verifier.uri={good}", f"data.path={ones}")
            assert status() == (good, before)

            training = ["verifier=prm", f"train.backbone={tiny}", "train.learning_rate=2e-3", "train.pack_tokens=128"]
            training += ["gate.fraction=0.5", "gate.min_spearman=0.9", "registry.name=weekly", "data.split=train"]
            jobs.save_job("weekly", compose_all([*common, *training, "deploy.on_promotion=true"])[0], None)
            jobs.retraining("weekly")
            (served, after), fp8 = status(), resolve("models:/weekly@champion-fp8").uri
            assert (served, after["generator"], after["gateway"]) == (fp8, before["generator"], before["gateway"])

            remote = run("evaluate", "remote", f"url={server.url}", "data.limit=8")
            assert status("rollback") == (good, before)
            assert not psutil.pid_exists(int(after["verifier-0"]))
        assert replies.keys() == {(200, good), (200, fp8)}

        local = run("evaluate", "local", "verifier=prm", f"verifier.uri={fp8}", "data.limit=8")
        same = [
            [(row["response"], row["score"], row["correct"]) for row in map(json.loads, path.read_text().splitlines())]
            for path in (tmp_path / "remote/predictions.jsonl", tmp_path / "local/predictions.jsonl")
        ]
        assert same[0] == same[1]
        assert (remote["verifier"], remote["generated_tokens"]) == (fp8, local["generated_tokens"])
        with pytest.raises(SystemExit, match=r"with search\.n=None"):
            run("evaluate", "other", f"url={server.url}", "search.n=2")
        assert client().get_run(first["mlflow_run_id"]).data.metrics["serving/requests_total.200"] > 0

        control = json.loads((home() / f"deployments/{server.port}/control.json").read_text())
        with socket.create_connection(("127.0.0.1", control["port"])) as stranger:
            stranger.sendall(b"0" * len(control["secret"]))
            assert stranger.recv(1) == b""
        with pytest.raises(httpx.TransportError):  # as from a web page
            httpx.post(f"http://127.0.0.1:{control['port']}", json={"id": 0, "call": "stop"})
        assert status() == (good, before)
    finally:
        main(["deploy", "stop", port])
    assert not psutil.pid_exists(int(before["generator"]))
    until(lambda: not psutil.pid_exists(int(before["gateway"])), seconds=30, pause=0.1)
    with pytest.raises(SystemExit, match="Nothing is deployed"):
        status()


def test_a_first_release_that_does_not_start_gets_one_message_and_leaves_nothing_running(run):
    port = f"serve.port={free_port()}"
    with pytest.raises(SystemExit, match=r"does not start: tensor_parallel=3 is more than the model's 2 KV heads"):
        run("deploy", "out", port, "tensor_parallel=3")
    until(no_gateway_runs, 30, 0.1)


def test_bench_measures_the_gateway_beside_the_engine(run):
    engine, gateway = run("bench", "out", "workload=gateway", "bench.repeats=1")["rows"]
    assert (engine["case"], gateway["case"], gateway["branches"]) == ("engine", "gateway", 4)
    assert gateway["share_of_engine"] == pytest.approx(gateway["tokens_per_second"] / engine["tokens_per_second"])


def test_bench_times_a_small_request_beside_each_huge_one(run, tmp_path):
    prm = ["verifier=prm", f"verifier.uri={save_trl(tmp_path / 'prm')}"]
    rows = run("bench", "out", "workload=interference", "bench.repeats=1", "bench.long_prompt_tokens=600", *prm)["rows"]
    assert [row["case"] for row in rows] == ["long prompt", "1 MiB prompt", "1,000 steps to score"]
    for row in rows:
        assert row["slowdown"] == pytest.approx(row["beside_seconds"] / row["alone_seconds"])


def test_a_pipeline_can_end_with_an_evaluation_through_a_deployment_of_its_own(run):
    evaluations = run("pipeline", "out", "verifier=confidence", "pipeline.deploy=true", "deploy.canaries=2")[
        "evaluations"
    ]
    own, served = (
        [evaluations[name][key] for key in ("accuracy", "generated_tokens")] for name in ("confidence", "deployed")
    )
    assert own == served
    until(no_gateway_runs, 30, 0.1)
