from dataclasses import replace

import pytest
import torch

from branchwise.kernels import cpu, reference
from branchwise.kernels.fp8 import quantize_rows
from branchwise.kernels.layer import Layer, Router
from branchwise.kernels.operations import AttentionOptions
from branchwise.kernels.plan import AttentionPlan, Segment

COUNT, TOP_K = 5, 3
BACKENDS = pytest.mark.parametrize("backend", [reference, cpu], ids=["reference", "cpu"])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def matrix(outputs, inputs):
    return (torch.randn(outputs, inputs) / inputs**0.5).bfloat16().float()


def make(backend, kind, weight, bias):
    if kind == "fp8_linear":
        return backend.fp8_linear(*quantize_rows(weight), bias)
    return getattr(backend, kind)(weight, bias)


def clamped(gate_up):
    return gate_up[:, ::2].clamp(max=1) * (gate_up[:, 1::2] + 1)


@BACKENDS
@pytest.mark.parametrize("kind", ["linear", "bf16_linear", "int8_linear", "fp8_linear"])
@pytest.mark.parametrize(("rows", "width", "inner", "activation"), [(1, 64, 32, None), (200, 72, 20, clamped)])
def test_experts_equal_each_experts_own_linear_layers(backend, kind, rows, width, inner, activation):
    stacks = [
        (matrix(COUNT * out, depth), torch.randn(COUNT * out)) for out, depth in [(2 * inner, width), (width, inner)]
    ]
    x, (chosen, weights) = torch.randn(rows, width), reference.route(torch.randn(rows, COUNT), TOP_K, True)
    expected = torch.zeros_like(x)
    for expert in range(COUNT):
        gate_up, down = (make(backend, kind, *(part.chunk(COUNT)[expert] for part in stack)) for stack in stacks)
        expected += down((activation or backend.silu_mul)(gate_up(x))) * (weights * (chosen == expert)).sum(1, True)
    experts = backend.experts(*(make(backend, kind, *stack) for stack in stacks), COUNT, activation)
    found = experts(x, chosen, weights)
    assert (found - expected).norm() < 1e-3 * expected.norm()
    if backend is cpu:
        assert torch.equal(found[-1:], experts(x[-1:], chosen[-1:], weights[-1:]))


def test_the_references_grouped_bf16_products_equal_its_fp32_ones():
    x, stacks = torch.randn(9, 64), (matrix(COUNT * 64, 64), matrix(COUNT * 64, 32))
    routed = reference.route(torch.randn(9, COUNT - 1), TOP_K, True)  # the last expert gets no rows
    narrow, wide = (
        reference.experts(*(reference.linear(stack.to(dtype), None) for stack in stacks), COUNT)(x.to(dtype), *routed)
        for dtype in (torch.bfloat16, torch.float32)
    )
    torch.testing.assert_close(narrow.float(), wide, atol=0.02, rtol=0)


@BACKENDS
def test_routing_weighs_the_best_experts_by_softmax(backend):
    logits = torch.tensor([[1.0, 4.0, 2.0, 3.0]]).log()
    for normalize, total in [(True, 7), (False, 10)]:
        chosen, weights = backend.route(logits, 2, normalize)
        assert chosen.tolist() == [[1, 3]]
        torch.testing.assert_close(weights, torch.tensor([[4.0, 3.0]]) / total)


def test_an_expert_that_does_not_exist_is_refused():
    experts = cpu.experts(cpu.linear(matrix(128, 64), None), cpu.linear(matrix(128, 32), None), 2)
    with pytest.raises(IndexError, match="does not exist"):
        experts(torch.randn(1, 64), torch.tensor([[2]]), torch.ones(1, 1))


def layer_of(backend, shape):
    torch.manual_seed(0)

    def norms(*widths):
        return tuple(backend.adopt(torch.rand(width) + 0.5) for width in widths)

    count = COUNT if shape == "experts" else 1
    sizes = (128, 64), (64, 64), (count * 64, 64), (count * 64, 32), (COUNT, 64)
    qkv, out, gate_up, down, router = (backend.linear(matrix(*size), None) for size in sizes)
    layer = Layer(backend, qkv, None, out, *norms(64), gate_up, down, *norms(64), eps=1e-5)
    changes = {
        "head norms": {"head_norms": norms(16, 16), "attention": AttentionOptions(window=3)},
        "norms after": {
            "head_norms": norms(64, 32),
            "output_norms": norms(64, 64),
            "mlp_norm": None,
            "next_norm": None,
        },
        "experts": {"router": Router(router, COUNT, TOP_K), "residual_scale": 0.22},
    }
    return replace(layer, **changes[shape])


def run(backend, layer):
    torch.manual_seed(1)
    x, angles = torch.randn(7, 64), torch.randn(7, 8)
    inputs = x, x.clone(), angles.cos(), angles.sin(), *torch.zeros(2, 2, 2, 16, 16)
    plan = AttentionPlan.of([Segment([0], 0, 6), Segment([1], 0, 1)], x.device)
    return torch.cat([torch.as_tensor(layer(*map(backend.adopt, inputs), plan)), x])


@pytest.mark.parametrize("shape", ["head norms", "norms after", "experts"])
def test_a_fused_layer_has_the_bits_of_its_operations_and_equals_the_reference(shape):
    layer = layer_of(cpu, shape)
    fused = cpu.fuse(layer)
    assert fused is not layer
    assert torch.equal(run(cpu, fused), run(cpu, layer))
    torch.testing.assert_close(run(cpu, fused), run(reference, layer_of(reference, shape)), atol=2e-5, rtol=0)
