import pytest
import torch

from branchwise.engine import Beam, Engine, KVConfig, ModelConfig, Prompt, Strategy
from branchwise.kernels import reference
from branchwise.kernels.gpu import attention
from branchwise.kernels.gpu.checked import CheckedBackend
from branchwise.kernels.gpu.probes import Probes, require_agreement
from branchwise.kernels.plan import AttentionPlan, Segment
from support.models import save_tiny

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("model", [{"architecture": "qwen3"}, {"architecture": "smollm3", "no_rope_layers": [0, 1]}])
def test_a_whole_search_on_the_kernels_sees_the_references_logits(model, device, tmp_path, monkeypatch):
    folder = save_tiny(tmp_path, **model, head_dim=64, num_key_value_heads=1, num_attention_heads=3)
    backend, logits = CheckedBackend(device, torch.float16), []

    def solve(backend, observe):
        monkeypatch.setattr("branchwise.engine.runtime.loader.select", lambda device, dtype: backend)
        model = ModelConfig(folder, dtype="float16", devices=device.type, batch_tokens=24)
        engine = Engine.load(model, Prompt(max_step_tokens=4, max_steps=3, max_tokens=12), KVConfig(64, page_size=8))
        executor = engine.generator.runtime.executor
        executor.head = lambda states, head=executor.head: observe(head(states))
        return engine.solve("2 + 3?", Strategy(Beam(width=2), budget=48))

    def record(found):
        logits.append(found.clone())
        return found

    def follow(expected):
        """The reference draws from the kernels' logits, so that a near-tie cannot part the two searches."""
        torch.testing.assert_close(logits[0], expected, atol=0.02, rtol=0)
        return logits.pop(0)

    result = solve(backend, record)
    assert len(logits) >= 12
    assert [step.text for step in solve(reference, follow).tree] == [step.text for step in result.tree]
    assert max(len(step.path) for step in result.tree) == 3
    assert not backend.failed
    assert {name for name, _ in backend.passed} == {
        "rms_norm",
        "add_rms_norm",
        "silu_mul",
        "rope_store",
        "attend",
        "sample",
    }


def test_the_check_catches_attention_that_skips_one_split(device, monkeypatch):
    def divide(*arguments, whole=attention.divide):
        work = whole(*arguments)
        work.tasks[0, 2] = work.tasks[0, 1]
        return work

    monkeypatch.setattr(attention, "divide", divide)
    probes, shape = Probes(device, torch.bfloat16), (1, 1, 64, 16, torch.bfloat16)
    with pytest.raises(AssertionError, match="not close"):
        require_agreement(probes.attend(attention.attend, *shape), probes.attend(reference.attend, *shape))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_layer_passes_its_checks_and_then_never_waits_for_a_gpu(device, dtype):
    backend = CheckedBackend(device, dtype)
    keys, values = (torch.zeros(3, 1, *shape, dtype=dtype, device=device) for shape in [(128, 16), (16, 128)])
    x, cos = torch.randn(2, 6 * 128).to(keys), torch.ones(2, 64, device=device)

    def layer():
        plan = AttentionPlan.of([Segment([0, 1], 17, 1), Segment([0, 2], 19, 1)], device)
        queries = backend.rope_store(backend.rms_norm(x, x[0], 1e-5).view(2, 6, 128), cos, cos, keys, values, plan)
        return backend.silu_mul(backend.attend(queries, keys, values, plan).flatten(1))

    first = layer()
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        second = layer()
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(first, second)
    assert len(backend.passed) == 4
