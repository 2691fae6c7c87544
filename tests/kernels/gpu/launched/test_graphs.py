"""Without a GPU, a replay runs the captured call again, as blind to a later pass's host arrays as a graph is."""

from unittest.mock import Mock

import pytest
import torch

from branchwise.engine import Beam, Engine, KVConfig, ModelConfig, Prompt, Strategy
from branchwise.engine.runtime.graphs import Graphs
from branchwise.kernels.gpu.checked import CheckedBackend
from support.models import save_tiny

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _replay_by_calling(device, monkeypatch):
    def capture(self, work):
        outputs = work()
        return lambda: [old.copy_(new) for old, new in zip(outputs, work(), strict=True)], outputs

    if device.type == "cpu":
        monkeypatch.setattr(Graphs, "_capture", capture)


def test_a_search_on_fixed_buffers_sees_the_eager_logits(device, tmp_path, monkeypatch):
    folder = save_tiny(tmp_path, head_dim=64, num_key_value_heads=1, num_attention_heads=2, num_hidden_layers=1)
    backend, logits = CheckedBackend(device, torch.float16), []
    monkeypatch.setattr("branchwise.engine.runtime.loader.select", lambda device, dtype: backend)

    def solve(graphs, observe):
        model = ModelConfig(folder, dtype="float16", devices=device.type, batch_tokens=24, speculate=False, context=64)
        engine = Engine.load(model, Prompt(max_step_tokens=4, max_steps=2, max_tokens=8), KVConfig(64, page_size=8))
        executor = engine.generator.runtime.executor
        executor.backbone.graphs, executor.overlaps = graphs, True
        executor.head = lambda states, head=executor.head: observe(head(states))
        result = engine.solve("2 + 3?", Strategy(Beam(width=3, children=1, restart=False), budget=48))
        assert executor.backbone.graphs is graphs
        return [step.text for step in result.tree], executor.passes

    def follow(found):
        torch.testing.assert_close(found, logits[0], atol=0.005, rtol=0)
        return logits.pop(0)

    expected, passes = solve(None, lambda found: logits.append(found.clone()) or found)
    assert solve(graphs := Graphs(device), follow) == (expected, passes)
    assert not graphs.failed
    assert (4, ()) in graphs.captured  # three rows and one of padding
    assert passes >= 2 * len(graphs.captured)


def test_a_graph_that_differs_from_the_eager_pass_is_said_and_never_used(device, monkeypatch):
    monkeypatch.setattr("branchwise.engine.runtime.graphs.log", log := Mock())
    graphs, calls = Graphs(device), iter([1, 2, 2] if device.type == "cpu" else [1, 2])
    [output] = graphs.run("key", lambda rows: [rows * next(calls, 1)], torch.ones(4, device=device))
    assert output.tolist() == [1] * 4
    assert (graphs.bucket(4), graphs.captured, log.warning.call_count) == (None, {}, 1)
