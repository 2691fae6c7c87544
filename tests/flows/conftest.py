import json
import uuid

import pytest

from branchwise.flows.cli import main


@pytest.fixture
def small(tiny):
    """Overrides for a tiny model, and a registered model of the test's own."""
    prompt = ["prompt.system=null", "prompt.examples=[]", "prompt.max_tokens=24", "prompt.max_step_tokens=8"]
    return [f"model.name={tiny}", *prompt, "budget=48", "data.limit=4", f"registry.name=r{uuid.uuid4().hex[:8]}"]


@pytest.fixture
def run(small, tmp_path):
    """Runs a flow on real Prefect and MLflow, into `tmp_path / output`, and returns its summary."""

    def call(command, output, *overrides):
        main([command, *small, f"output={tmp_path / output}", *overrides])
        return json.loads((tmp_path / output / "summary.json").read_text())

    return call
