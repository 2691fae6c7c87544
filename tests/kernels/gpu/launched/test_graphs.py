"""Without a GPU, a replay runs the captured call again, as blind to a later pass's host arrays as a graph is."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch

from branchwise.engine import Beam, Engine, KVConfig, ModelConfig, Prompt, Strategy
from branchwise.engine.models.model import Model
from branchwise.engine.runtime.batch import Batch
from branchwise.engine.runtime.graphs import Graphs
from branchwise.engine.runtime.loader import build_backbone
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
        options = {"batch_tokens": 24, "speculate": False, "context": 64, "cuda_graphs": False}
        model = ModelConfig(folder, dtype="float16", devices=device.type, **options)
        engine = Engine.load(model, Prompt(max_step_tokens=4, max_steps=2, max_tokens=8), KVConfig(64, page_size=8))
        executor = engine.generator.runtime.executor
        executor.overlaps = True
        if graphs:
            executor.backbone.start_graphs()
        executor.head = lambda states, head=executor.head: observe(head(states))
        result = engine.solve("2 + 3?", Strategy(Beam(width=3, children=1, restart=False), budget=48))
        return [step.text for step in result.tree], executor.passes, executor.backbone.graphs

    def follow(found):
        torch.testing.assert_close(found, logits[0], atol=0.005, rtol=0)
        return logits.pop(0)

    expected, passes, _ = solve(False, lambda found: logits.append(found.clone()) or found)
    *found, graphs = solve(True, follow)
    assert found == [expected, passes]
    assert not graphs.failed
    assert graphs.captured[4, ()].checked  # three rows and one of padding
    assert passes >= 2 * len(graphs.captured)


def test_a_later_pipeline_stage_gives_its_graph_each_passes_own_stream(device, tmp_path, monkeypatch):
    folder = save_tiny(tmp_path, head_dim=64, num_key_value_heads=1, num_attention_heads=2)
    backend = CheckedBackend(device, torch.float16)
    monkeypatch.setattr("branchwise.engine.runtime.loader.select", lambda device, dtype: backend)
    model = ModelConfig(folder, dtype="float16", devices=device.type, cuda_graphs=False)
    decoder = model.decoder(Model.open(folder), layers=range(1, 2))
    eager, graphed = (build_backbone(model, decoder, KVConfig(4), 64) for _ in range(2))
    graphed.start_graphs()
    zero = np.zeros(1, np.int32)
    for position in range(2):
        batch = Batch(np.array([[5], [0], [position]], np.int32), zero, zero, np.zeros((3, 1), np.int32), (), [], [])
        stream = torch.rand(1, decoder.stream_width, dtype=torch.float16, device=device)
        torch.testing.assert_close(*(each.run(batch, stream=stream.clone())[0] for each in (eager, graphed)))
    assert graphed.graphs.captured[1, ()].checked


def test_a_graph_that_took_a_value_from_the_host_is_said_and_never_used(device, monkeypatch):
    monkeypatch.setattr("branchwise.engine.runtime.graphs.log", log := Mock())
    graphs, ones = Graphs(device), torch.ones(4, device=device)
    for factor in (1, 2):
        [output] = graphs.run("key", lambda rows, factor=factor: [rows * factor], ones)
        assert output.tolist() == [factor] * 4
    assert (graphs.bucket(4), graphs.captured, log.warning.call_count) == (None, {}, 1)


@pytest.mark.parametrize("verdicts", [[False], [True, False]])
def test_a_rank_runs_the_same_passes_as_a_peer_whose_graph_failed(device, verdicts):
    graphs, forward = Graphs(device, Mock(side_effect=verdicts)), Mock(side_effect=lambda rows: [rows + 1])
    for _ in verdicts:
        graphs.run("key", forward, torch.ones(4, device=device))
    assert graphs.bucket(4) is None
    replays = len(verdicts) - 1 if device.type == "cpu" else 0
    assert forward.call_count == len(verdicts) + 2 + replays  # the capture, and the pass that mends the KV


@pytest.mark.skipif(not torch.cuda.is_available(), reason="only CUDA captures")
def test_a_pass_that_reads_the_device_falls_back_and_leaves_cuda_usable(device):
    graphs = Graphs(device)
    [output] = graphs.run("key", lambda rows: [rows * rows.sum().item()], torch.ones(4, device=device))
    torch.cuda.empty_cache()
    assert graphs.failed
    assert (output + 0 * torch.rand(4, device=device)).tolist() == [4] * 4
