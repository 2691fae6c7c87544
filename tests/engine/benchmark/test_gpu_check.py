"""`make gpu-check` at toy size, so that a visit to a GPU is not lost to a typo."""

import logging
import subprocess
import sys

import pytest

from branchwise.engine.benchmark.gpu_check.__main__ import main
from branchwise.engine.benchmark.gpu_check.report import Report
from branchwise.engine.benchmark.gpu_check.speed import steady_rate
from branchwise.kernels import cpu


@pytest.mark.parametrize(("part", "checks"), [("searches", 4), ("speed", 2)])
def test_each_part_passes(part, checks, capsys):
    assert main([part, "toy"]) == 0
    assert capsys.readouterr().out.count("\nok ") == checks


def test_a_wrong_kernel_fails_its_check_and_the_others_still_run(monkeypatch, capsys):
    monkeypatch.setattr(cpu, "fuse", lambda layer: layer)
    monkeypatch.setattr(cpu, "attend", lambda *arguments, attend=cpu.attend: attend(*arguments) / 2)
    assert main(["searches", "toy"]) == 1
    assert capsys.readouterr().out.endswith("Failed: toy, eager, log-probabilities\n")


def test_a_fall_back_fails_a_check():
    report = Report()
    report.check("kernels", lambda: logging.getLogger("branchwise.kernels.backend").warning("Slower.") or "right")
    assert report.failures == ["kernels"]


def test_the_peer_is_timed_from_when_all_its_requests_decode():
    assert steady_rate([[1, 2, 10, 11, 12], [9, 10, 11, 12, 13]]) == pytest.approx(5 / 3)


def test_it_needs_nothing_that_a_bare_gpu_image_lacks():
    absent = "prefect", "hydra", "omegaconf", "mlflow", "deepspeed", "math_verify", "fastapi", "redis", "sklearn"
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {main.__module__}"
    assert subprocess.run([sys.executable, "-P", "-c", code]).returncode == 0
