"""A release is served from the files that it was made from, or not at all."""

import json
import shutil
from pathlib import Path

import psutil
import pytest

from branchwise.flows.cli import main
from branchwise.flows.config.compose import compose_all
from branchwise.flows.config.settings import Settings
from branchwise.flows.process.home import home
from branchwise.flows.resources.release import make_release
from branchwise.flows.resources.verifiers import locate_verifier
from support.coin import save_coin, save_coin_head
from support.models import save_tiny
from support.reward_models import save_trl
from support.servers import Server, chat
from support.waiting import free_port, until


def release(*overrides):
    settings = Settings.parse(compose_all(overrides)[0])
    return make_release(settings, locate_verifier(settings))


def append(path, text=" "):
    with Path(path).open("a") as file:
        file.write(text)


@pytest.mark.parametrize("file", ["config.json", "chat_template.jinja", "generation_config.json", "tokenizer.json"])
def test_an_edit_to_any_file_of_a_model_needs_a_new_generator(tmp_path, file):
    model = f"model.name={save_tiny(tmp_path)}"
    before = release(model)
    assert release(model).digest == before.digest
    append(tmp_path / file)
    assert (release(model).generator != before.generator, release(model).digest != before.digest) == (True, True)


def test_the_seed_the_budget_and_a_verifiers_files_each_make_another_release(tmp_path):
    coin, head, prm = save_coin(tmp_path / "coin"), tmp_path / "head", tmp_path / "prm"
    releases = [release(f"model.name={coin}", *more) for more in ([], ["seed=1"], ["budget=9"])]
    for digit in "12":
        shutil.rmtree(head, ignore_errors=True)
        releases += [release(f"model.name={coin}", f"verifier.uri={save_coin_head(head, coin, digit)}")]
        releases += [release(f"model.name={coin}", f"verifier.uri={save_trl(prm, seed=int(digit))}")]
    assert (len({each.digest for each in releases}), len({each.generator for each in releases})) == (7, 1)


@pytest.mark.process
def test_a_run_is_not_resumed_with_other_files_or_another_pool_for_its_verifier(run, tmp_path):
    overrides = f"model.name={save_tiny(tmp_path / 'model')}", f"verifier.uri={save_trl(tmp_path / 'prm')}"
    run("evaluate", "out", *overrides)
    with pytest.raises(SystemExit, match=r"another verifier\.kv\.pages"):
        run("evaluate", "out", *overrides, "verifier.kv.pages=9")
    save_trl(tmp_path / "prm", seed=1)
    with pytest.raises(SystemExit, match="another verifier_digest"):
        run("evaluate", "out", *overrides)
    append(tmp_path / "model/chat_template.jinja", "Well,")
    with pytest.raises(SystemExit, match="another generator_identity"):
        run("evaluate", "out", *overrides)


@pytest.mark.process
def test_overwritten_weights_are_served_by_no_rollback_or_restart_and_a_hung_worker_by_no_deploy(
    run, tmp_path, capsys, monkeypatch
):
    server, folder = Server(home(), free_port()), tmp_path / "model"
    port = f"serve.port={server.port}"

    def deploy(output, seed):
        assert run("deploy", output, f"model.name={save_tiny(folder, seed=seed)}", port, "deploy.canaries=1")[
            "deployed"
        ]
        capsys.readouterr()
        main(["deploy", "status", port])
        generator = psutil.Process(int(capsys.readouterr().out.partition("generator ")[2].split()[0]))
        reply = server.post(chat()).json()
        return generator, (reply["search"]["release"], json.dumps(reply["choices"]))

    try:
        (_, first), (generator, second) = deploy("first", seed=0), deploy("second", seed=1)
        assert not set(first) & set(second)
        with pytest.raises(SystemExit, match="have changed since this release was made"):
            main(["deploy", "rollback", port])

        with monkeypatch.context() as patch:
            patch.setattr("branchwise.flows.resources.deployment.source_digest", lambda: "a later one")
            for command in (lambda: deploy("upgraded", seed=1), lambda: main(["deploy", "rollback", port])):
                with pytest.raises(SystemExit, match=r"another version of Branchwise\. Run `branchwise deploy stop"):
                    command()
            main(["deploy", "status", port])

        generator.suspend()
        replacement, third = deploy("third", seed=1)
        assert (third, replacement != generator) == (second, True)

        save_tiny(folder, seed=2)
        replacement.kill()
        log = home() / f"deployments/{server.port}/gateway.log"
        until(lambda: "did not start again: The files of" in log.read_text(), pause=0.2)
        assert (server.ready(), server.post(chat()).status_code) == (False, 503)
    finally:
        main(["deploy", "stop", port])
