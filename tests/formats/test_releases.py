from pathlib import Path

from branchwise.flows.config.retired import drop_retired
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
    assert Settings.parse(drop_retired(launch.config)).budget == 48
