import pytest
import torch

from branchwise.kernels import fp8, reference
from branchwise.kernels.gpu import rowwise
from branchwise.kernels.gpu.checked import CheckedBackend

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize(("width", "dtype"), [(64, torch.float16), (576, torch.bfloat16), (4880, torch.float16)]),
]


@pytest.fixture
def x(device, width, dtype):
    """Rows of very different sizes, which do not lie next to each other."""
    return (torch.randn(4, 2 * width) * torch.tensor([[1e-3], [1], [300], [0]])).to(device, dtype)[:, :width]


@pytest.fixture
def _fp8_arithmetic(device):
    if device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8 arithmetic")


def assert_within_roundings(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=2 * torch.finfo(expected.dtype).eps)


def test_the_norm_equals_the_reference(x):
    weight = torch.randn(x.shape[1]).to(x)
    assert_within_roundings(rowwise.rms_norm(x, weight, 1e-5), reference.rms_norm(x, weight, 1e-5))


def test_the_fused_addition_equals_the_reference(x):
    weight, update, ours, theirs = torch.randn(x.shape[1]).to(x), torch.randn_like(x), x.contiguous(), x.contiguous()
    found = rowwise.add_rms_norm(ours, update, weight, 1e-5)
    assert_within_roundings(found, reference.add_rms_norm(theirs, update, weight, 1e-5))
    assert torch.equal(ours, theirs)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
def test_the_gated_activation_equals_the_reference(x):
    gate_up = torch.cat([x, torch.randn_like(x)], 1)
    assert_within_roundings(rowwise.silu_mul(gate_up), reference.silu_mul(gate_up))


@pytest.mark.usefixtures("_fp8_arithmetic")
def test_the_quantizer_gives_the_references_bits(x):
    rounded, scales = rowwise.quantize_rows(x)
    expected, expected_scales = fp8.quantize_rows(x.cpu())  # on a GPU, torch divides by a constant inexactly
    assert torch.equal(scales.cpu(), expected_scales)
    assert torch.equal(rounded.cpu().view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.usefixtures("_fp8_arithmetic")
def test_native_fp8_products_use_the_quantizer_and_equal_widened_ones(x, monkeypatch):
    if x.device.type == "cpu":
        monkeypatch.setattr(fp8, "has_fp8_products", lambda weight: True)
        monkeypatch.setattr(fp8, "_MOST_PROBED", 3)  # FP8 products are slow here
    weight, scale = fp8.quantize_rows(torch.randn(32, x.shape[1], device=x.device) / x.shape[1] ** 0.5)
    backend = CheckedBackend(x.device, x.dtype)
    found = backend.fp8_linear(weight, scale, None)(x).float()
    expected = fp8.FP8Linear(weight, scale, None, native=False)(x).float()
    assert ((found - expected).norm(dim=1) <= 0.02 * expected.norm(dim=1)).all()
    assert backend.passed == {("quantize_rows", (x.shape[1],))}
