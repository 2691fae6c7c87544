"""Two generators behind one gateway, on a real bus."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from branchwise.flows.cli import main
from branchwise.flows.process.home import home
from support.bus import PASSWORD
from support.servers import ENDLESS, Server, chat
from support.waiting import free_port, until

pytestmark = pytest.mark.process

NAMES = ("generator", "generator-1")


def test_replicas_take_prompts_by_prefix_stand_in_for_each_other_and_share_the_bus(
    run, bus, tmp_path, capfd, monkeypatch
):
    monkeypatch.setenv("BRANCHWISE_BUS_AUTH", "")
    server = Server(home(), free_port())
    port = f"serve.port={server.port}"
    settings = [port, f"kv.bus={bus.url}", "kv.pages=512", f"serve.max_budget={10**7}", "deploy.canaries=2"]
    settings += ["prompt=small", "task=math"]
    said = []

    def processes():
        main(["deploy", "status", port])
        said.append(capfd.readouterr())
        line = said[-1].out.rpartition("processes: ")[2].splitlines()[0]
        return {name: int(pid) for name, pid in map(str.split, line.split(", ")) if pid.isdigit()}

    def ask(question, **fields):
        """The replica that answers, and the reply."""
        before = [server.metric("sampled_tokens_total", worker=name) for name in NAMES]
        reply = server.post(chat(question, **fields)).json()
        (name,) = (
            name
            for name, n in zip(NAMES, before, strict=True)
            if server.metric("sampled_tokens_total", worker=name) > n
        )
        return name, reply

    try:
        run("deploy", "one", *settings)
        alone = processes()
        run("deploy", "two", *settings, "replicas=2")
        assert processes().keys() - alone.keys() == {"generator-1"}
        assert processes()["generator"] == alone["generator"]

        manual = "A long manual. " * 40
        with ThreadPoolExecutor(1) as pool:
            busy = pool.submit(server.post, chat(**ENDLESS, deadline=6))
            server.wait_for("running_requests", 1)
            expected = server.post(chat(manual + "Why?")).json()["choices"]  # on the idle one, which is the second
            psutil.Process(alone["generator"]).kill()
            assert busy.result().status_code == 200
        server.wait_for("worker_up", 2)
        assert ask(manual + "How?")[0] == "generator-1"
        assert ask("Short?")[0] == "generator"

        psutil.Process(processes()["generator-1"]).kill()
        until(lambda: not server.metric("worker_up", worker="generator-1"), pause=0.05)
        reply = server.post(chat(manual + "Why?")).json()
        assert reply["choices"] == expected
        assert server.metric("restored_tokens_total", worker="generator") >= 592
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 592
    finally:
        main(["deploy", "stop", port])

    assert json.loads((tmp_path / "two/summary.json").read_text())["deployed"]
    files = [
        path for folder in (home(), tmp_path / "one", tmp_path / "two") for path in folder.rglob("*") if path.is_file()
    ]
    assert {"mlflow.db", "prefect.db", "gateway.log", "config.yaml"} <= {path.name for path in files}
    assert not [path for path in files if PASSWORD.encode() in path.read_bytes()]
    assert PASSWORD not in str(said)
