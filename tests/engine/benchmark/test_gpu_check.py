"""The GPU check at toy size, so that a visit to a GPU is not lost to a typo."""

import json
import logging
import os
import subprocess
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

from branchwise.engine.benchmark.gpu_check import parts
from branchwise.engine.benchmark.gpu_check.__main__ import main
from branchwise.engine.benchmark.gpu_check.report import Report
from branchwise.kernels import cpu

ABSENT = (
    "prefect hydra omegaconf mlflow deepspeed math_verify fastapi uvicorn pydantic redis chardet llguidance openpyxl"
)


def run(folder, part):
    status = main([part, "--toy", "--output", str(folder)])
    return status, json.loads((folder / f"{part}.json").read_text())["checks"]


@pytest.mark.parametrize(("part", "count"), [("prm", 2), ("training", 4), ("families", 3)])
def test_each_part_passes(tmp_path, monkeypatch, part, count):
    monkeypatch.setattr(
        parts, "FAMILIES", {name: parts.FAMILIES[name] for name in ("Granite 3.1 MoE", "Gemma 2", "gpt-oss")}
    )
    torch.backends.cuda.enable_cudnn_sdp(True)
    status, checks = run(tmp_path, part)
    assert (status, [check["fault"] for check in checks]) == (0, [None] * count)
    assert torch.backends.cuda.cudnn_sdp_enabled() == (part != "training")


def test_the_searches_need_nothing_that_a_bare_gpu_image_lacks(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({ABSENT.split()}))")
    command = [sys.executable, "-P", "-m", parts.__package__, "searches", "--toy", "--output", tmp_path]
    paths = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])  # for its children too
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("\nok ")) == (0, 4), done.stdout + done.stderr
    assert json.loads((tmp_path / "searches.json").read_text())["finished"]


def test_speed_is_a_share_of_each_limit_and_a_peer_that_stops_short_fails(tmp_path, monkeypatch):
    engine = SimpleNamespace(generate=lambda **_: [{"meta_info": {"completion_tokens": 8}}], shutdown=lambda: None)
    monkeypatch.setitem(
        sys.modules, "sglang", SimpleNamespace(Engine=lambda **_: engine, __spec__=ModuleSpec("", None))
    )
    status, (_, *ours, peer) = run(tmp_path, "speed-1b")
    shares = [value for check in ours for name, value in check["figures"].items() if name.startswith("share")]
    assert [0 < share < 1 for share in shares] == [True] * 4
    assert status == 1
    assert "sglang did not finish" in peer["fault"]


def test_a_wrong_kernel_fails_its_check_and_the_others_still_run(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "fuse", lambda layer: layer)
    monkeypatch.setattr(cpu, "attend", lambda *arguments, attend=cpu.attend: attend(*arguments) / 2)
    status, checks = run(tmp_path, "searches")
    assert (status, [bool(check["fault"]) for check in checks]) == (1, [True, False, False, False])


def test_a_part_that_crashes_or_hangs_does_not_stop_the_next(tmp_path, monkeypatch, capsys):
    def child(command, **_):
        if "kernels" in command:
            raise subprocess.TimeoutExpired(command, 1)
        return SimpleNamespace(returncode=-11 * ("prm" in command))

    monkeypatch.setattr(subprocess, "run", child)
    assert main(["--toy", "--output", str(tmp_path)]) == 1
    assert capsys.readouterr().out == "Failed parts: kernels, prm\n"


def test_a_fall_back_fails_a_check_and_is_on_disk_at_once(tmp_path):
    report = Report(tmp_path / "part.json")
    report.check("kernels", lambda: logging.getLogger("branchwise.kernels.backend").warning("Slower.") or {"error": 0})
    saved = json.loads((tmp_path / "part.json").read_text())
    assert (report.failures, saved["finished"], saved["checks"][0]["figures"]) == (["kernels"], False, {"error": 0})
