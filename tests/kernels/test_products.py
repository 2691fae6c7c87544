from unittest.mock import Mock

import pytest
import torch

from branchwise.kernels import cpu, int8, reference
from branchwise.kernels.cpu import packing
from branchwise.kernels.cpu.dot_tiles import BF16_PRODUCTS
from branchwise.kernels.fp8 import E4M3, quantize_rows


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("rows", [1, 7, 131])
def test_packed_products_are_exact_and_keep_the_stored_width(stored, rows):
    weight, bias, x = torch.randn(200, 77).to(stored).float(), torch.randn(200), torch.randn(rows, 77)
    packed = cpu.linear(weight, bias)
    torch.testing.assert_close(packed(x), x @ weight.T + bias, atol=1e-4, rtol=0)
    assert torch.equal(packed(x)[:1], packed(x[:1]))
    assert 1 <= packed.nbytes / (weight.numel() * stored.itemsize) < 1.5  # the last panel is padded


@pytest.mark.parametrize(("rows", "depth"), [(1, 64), (7, 77), (131, 3500)])
def test_bf16_products_round_the_input_alone_and_only_where_the_processor_has_them(rows, depth):
    weight, bias, x = torch.randn(200, depth).bfloat16().float(), torch.randn(200), torch.randn(rows, depth)
    packed, rounded = cpu.bf16_linear(weight, bias), x.bfloat16().float() if BF16_PRODUCTS else x
    torch.testing.assert_close(packed(x), rounded @ weight.T + bias, atol=1e-3, rtol=0)
    assert torch.equal(packed(x)[-1:], packed(x[-1:]))
    x[0, 0] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)  # a NaN that a carry would make 0
    assert packed(x)[0].isnan().all()


def test_a_weight_that_is_not_bf16_is_never_rounded():
    weight, x = torch.randn(64, 64), torch.randn(3, 64)
    assert torch.equal(cpu.bf16_linear(weight, None)(x), cpu.linear(weight, None)(x))


@pytest.mark.parametrize("make", [cpu.linear, cpu.bf16_linear, cpu.int8_linear])
def test_a_packed_layer_is_rebuilt_from_its_tensors(make):
    packed, x = make(torch.randn(70, 90).bfloat16(), torch.randn(70)), torch.randn(3, 90)
    assert torch.equal(
        packing.PackedLinear({name: each.clone() for name, each in packed.tensors.items()})(x), packed(x)
    )


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize(("rows", "depth"), [(1, 64), (7, 120), (131, 576), (13, 3500)])
def test_8_bit_products_equal_the_reference_at_any_width(rows, depth):
    weight, bias, x = torch.randn(250, depth), torch.randn(250), torch.randn(rows, depth)
    packed = cpu.int8_linear(weight, bias)
    assert error(packed(x), reference.int8_linear(weight, bias)(x)) < 1e-3  # a tie may round either way
    assert error(packed(x), x @ weight.T + bias) < 0.025
    assert torch.equal(packed(x)[:1], packed(x[:1]))
    assert 1 <= packed.nbytes / weight.numel() < 1.25


def test_the_rotation_leaves_bits_for_the_inputs_beside_an_outlier():
    weight, x = torch.randn(64, 2048), torch.randn(16, 2048)
    x[:, 0], weight[:, 0] = 200, 0
    step = 200 / 127
    unrotated = error((x / step).round() * step @ weight.T, x @ weight.T)
    assert error(cpu.int8_linear(weight, None)(x), x @ weight.T) < unrotated / 3


@pytest.mark.parametrize("sign", [1, -1])
def test_16_bit_partial_sums_cannot_saturate(sign):
    """Every rotated weight and activation is as large as it can be."""
    x = int8.rotate(torch.ones(1, 256)) / int8.BLOCK
    assert cpu.int8_linear(sign * x, None)(x).item() == pytest.approx(sign * 4)


def test_a_wrong_8_bit_kernel_is_said_and_replaced(monkeypatch):
    monkeypatch.setattr(packing, "ZERO_POINT", 63)
    monkeypatch.setattr(packing, "log", log := Mock())
    monkeypatch.setattr(packing, "_integer_tile_agrees", packing._integer_tile_agrees.__wrapped__)
    weight, x = torch.randn(64, 64), torch.randn(2, 64)
    assert torch.equal(
        torch.from_numpy(cpu.int8_linear(weight, None)(x.numpy())), reference.int8_linear(weight, None)(x)
    )
    assert log.warning.call_count == 1


def test_8_bit_sums_cannot_overflow_and_hide_no_nan():
    x = torch.tensor([[1.0], [-1.0], [0.0], [torch.nan], [torch.inf]]).expand(-1, 30_000)
    found = cpu.int8_linear(torch.ones(1, 30_000), None)(x)[:, 0]
    expected = torch.tensor([30_000, -30_000, 0, torch.nan, torch.nan])
    torch.testing.assert_close(found, expected, atol=0, rtol=5e-3, equal_nan=True)


def test_row_operations_equal_the_reference():
    x, weight = torch.randn(5, 90) * 30, torch.randn(90)
    torch.testing.assert_close(cpu.rms_norm(x, weight, 1e-5), reference.rms_norm(x, weight, 1e-5))
    torch.testing.assert_close(cpu.silu_mul(x), reference.silu_mul(x), atol=1e-4, rtol=1e-5)


def test_each_row_is_quantized_on_its_own_scale():
    x = torch.randn(3, 64) * torch.tensor([[1e-4], [1e4], [0]])
    rounded, scale = quantize_rows(x)
    assert rounded.dtype == E4M3
    assert ((rounded.float() * scale - x).abs() <= x.abs() / 16 + scale / 512).all()


@pytest.mark.parametrize("backend", [reference, cpu], ids=["reference", "cpu"])
def test_fp8_products_equal_torchs_scaled_product(backend):
    (weight, scale), x = quantize_rows(torch.randn(128, 64) ** 5), torch.randn(9, 64)  # with subnormal weights
    rounded, row_scale = quantize_rows(x)
    one = torch.ones(())
    expected = torch._scaled_mm(rounded, weight.T, one, one, out_dtype=torch.float32) * row_scale * scale.T
    product = backend.fp8_linear(weight, scale, None)
    torch.testing.assert_close(product(x), expected, atol=1e-3, rtol=1e-4)
    assert product.nbytes == 128 * 64 + 128 * 4
