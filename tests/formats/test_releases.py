import json
from pathlib import Path

from branchwise.flows.config.settings import Settings
from branchwise.flows.resources.history import load_releases, save_releases


def test_a_deployments_stored_releases_open_and_are_stored_again_without_their_keys(tmp_path):
    (deployed,) = load_releases(Path(__file__).with_name("deployment-1"), {"HF_TOKEN": "hunter2"})
    launch = deployed.release.launch
    assert (deployed.note, launch.secrets) == ({"reason": "It answers."}, {"HF_TOKEN": "hunter2"})
    assert launch.pins["model"]
    save_releases(tmp_path, [deployed])
    assert "hunter2" not in (tmp_path / "releases.json").read_text()
    assert load_releases(tmp_path, launch.secrets) == [deployed]
    assert Settings.parse(launch.config).budget == 48


def test_a_release_from_before_the_cue_is_served_as_it_was(tmp_path):
    stored = json.loads((Path(__file__).with_name("deployment-1") / "releases.json").read_text())
    config = stored["releases"][0]["release"]["launch"]["config"]
    del config["prompt"]["cue"], config["decided"]
    config["task"], config["model"]["fill_rows"] = {"_target_": None}, None
    (tmp_path / "releases.json").write_text(json.dumps(stored))
    settings = Settings.parse(load_releases(tmp_path, {})[0].release.launch.config)
    assert (settings.prompt.cue, settings.task) == (False, {"_target_": "branchwise.engine.Math"})
