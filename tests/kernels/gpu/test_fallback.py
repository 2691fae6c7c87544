import logging
import sys
from unittest.mock import Mock

import pytest
import torch

from branchwise.kernels import backend, fp8, reference
from branchwise.kernels.gpu import attention, rope, rowwise
from branchwise.kernels.gpu.checked import CheckedBackend
from branchwise.kernels.operations import AttentionOptions
from branchwise.kernels.plan import AttentionPlan, Segment
from support.attention import random_pool

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


@pytest.fixture(autouse=True)
def warnings(monkeypatch):
    """Not `caplog`, which hears nothing once a test of the command line has taken over the package's logger."""
    heard = []
    for module in ("backend", "gpu.checked"):
        log = logging.getLogger(f"branchwise.kernels.{module}")
        monkeypatch.setattr(log, "warning", lambda text, *rest: heard.append(text % rest))
    backend._triton.cache_clear()
    yield heard
    backend._triton.cache_clear()


def attention_inputs(heads=4, head_dim=64, page_size=16):
    keys, values = (part.half() for part in random_pool(1, head_dim, page_size))
    return torch.randn(2, heads, head_dim).half(), keys, values, AttentionPlan.of([Segment([7], 1, 2)], CPU)


def failing_to_compile(*arguments):
    raise RuntimeError("ptxas\nfailed")


def giving_nan(queries, *rest):
    return queries * torch.nan


def ignoring_values(queries, keys, values, *rest):
    return reference.attend(queries, keys, values * 0, *rest)


def test_cuda_gets_the_kernels_in_16_bits_only():
    assert isinstance(backend.select(CUDA, torch.float16), CheckedBackend)
    assert isinstance(backend.select(CUDA, torch.bfloat16), CheckedBackend)
    assert backend.select(CUDA, torch.float32) is backend.select(CPU, torch.bfloat16) is reference


def test_without_triton_the_reference_runs_after_one_warning(monkeypatch, warnings):
    monkeypatch.delitem(sys.modules, "branchwise.kernels.gpu.checked")
    monkeypatch.delitem(sys.modules, "branchwise.kernels.gpu.attention")
    monkeypatch.delattr("branchwise.kernels.gpu.attention")
    monkeypatch.setitem(sys.modules, "triton", None)
    assert backend.select(CUDA, torch.bfloat16) is backend.select(CUDA, torch.bfloat16) is reference
    assert ["Triton cannot be loaded" in text for text in warnings] == [True]


@pytest.mark.parametrize(
    ("kernel", "reason"), [(failing_to_compile, "ptxas failed"), (giving_nan, "nan"), (ignoring_values, "not close")]
)
def test_after_a_failed_check_everything_runs_on_the_reference(monkeypatch, warnings, kernel, reason):
    monkeypatch.setattr(attention, "attend", kernel)
    monkeypatch.setattr(rowwise, "silu_mul", failing_to_compile)
    checked, inputs, x = CheckedBackend(CPU, torch.float16), attention_inputs(), torch.randn(2, 8).half()
    for _ in range(2):
        assert torch.equal(checked.attend(*inputs), reference.attend(*inputs))
        assert torch.equal(checked.silu_mul(x), reference.silu_mul(x))
    assert ["attend" in text and reason in text for text in warnings] == [True]


def test_a_kernel_that_ignores_an_option_fails_only_where_that_is_used(monkeypatch, warnings):
    for name, value in {"window": 1, "soft_cap": 2.0, "sinks": torch.ones(4)}.items():
        kernel = Mock(
            side_effect=lambda *given, name=name: reference.attend(*given[:4], given[4]._replace(**{name: None}))
        )
        monkeypatch.setattr(attention, "attend", kernel)
        checked, inputs, options = (
            CheckedBackend(CPU, torch.float16),
            attention_inputs(),
            AttentionOptions(**{name: value}),
        )
        checked.attend(*inputs)
        assert torch.equal(checked.attend(*inputs, options), reference.attend(*inputs, options))
        checked.attend(*inputs)
        assert (checked.failed, kernel.call_count) == (True, 4)


def test_a_wrong_cache_write_is_caught_before_it_reaches_the_pool(monkeypatch, warnings):
    def misplacing(qkv, cos, sin, keys, values, plan):
        values[0] = 0
        return reference.rope_store(qkv, cos, sin, keys, values, plan)

    monkeypatch.setattr(rope, "rope_store", misplacing)
    (qkv, keys, values, plan), cos = attention_inputs(), torch.ones(2, 32)
    CheckedBackend(CPU, torch.float16).rope_store(qkv, cos, cos, keys, values, plan)
    assert values[0].any()
    assert torch.equal(values[7, 0, 1:3], qkv[:, -1])
    assert len(warnings) == 1


def test_a_kernel_is_checked_once_for_each_shape_and_then_used(monkeypatch, warnings):
    calls = []

    def kernel(queries, keys, *rest):
        calls.append("real" if len(queries) == 2 else f"check {keys.shape[-1]}")
        return reference.attend(queries, keys, *rest)

    monkeypatch.setattr(attention, "attend", kernel)
    checked = CheckedBackend(CPU, torch.float16)
    for page_size in (16, 16, 8, 16):
        checked.attend(*attention_inputs(page_size=page_size))
    assert calls == ["check 16", "real", "real", "check 8", "real", "real"]
    assert not warnings


@pytest.mark.parametrize("shape", [{"head_dim": 264}, {"page_size": 5}, {"heads": 71}], ids=str)
def test_an_unsupported_shape_runs_on_the_reference_after_one_warning(monkeypatch, warnings, shape):
    monkeypatch.setattr(attention, "attend", failing_to_compile)
    checked, inputs = CheckedBackend(CPU, torch.float16), attention_inputs(**shape)
    for _ in range(2):
        assert torch.equal(checked.attend(*inputs), reference.attend(*inputs))
    assert not checked.failed
    assert not checked.capturable(len(inputs[0][0]), *inputs[1].shape[1:])
    assert ["No Triton kernel takes" in text for text in warnings] == [True]


def test_the_gpu_backend_has_every_operation():
    assert {name for name in vars(backend.Backend) if not name.startswith("_")} <= set(dir(CheckedBackend))


def test_a_product_that_cublas_lacks_or_gets_wrong_is_replaced_for_those_rows(monkeypatch):
    calls = []

    def scaled_mm(x, weight, x_scale, scale, out_dtype):
        calls.append("by tensor" if scale.ndim == 0 else "by rows")
        if len(x) == 100 or (scale.ndim and len(x) <= 256):
            raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
        return (x.float() @ weight.float() * x_scale * scale).to(out_dtype) * (len(x) <= 1024)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(fp8, "_products", {})
    weight, scale = fp8.quantize_rows(torch.randn(16, 32))
    linear, x = fp8.FP8Linear(weight, scale, None, native=True), torch.randn(3000, 32)
    linear(x[:1])
    for rows, used in {1: ["by tensor"], 100: ["by tensor"], 256: ["by tensor"], 257: ["by rows"], 3000: []}.items():
        calls.clear()
        expected = x[:rows] @ (weight.float() * scale).T
        assert (linear(x[:rows]) - expected).norm() < 0.05 * expected.norm()
        assert calls == used
