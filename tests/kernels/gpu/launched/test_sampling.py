import pytest
import torch

from branchwise.kernels import reference
from branchwise.kernels.gpu import sampling

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

SETTINGS = [(0, 40, 1.0), (0.7, 40, 1.0), (1.5, 3, 1.0), (1, None, 1.0), (0.6, None, 0.95), (2, 20, 0.8), (1, 900, 0.5)]


def inputs(device, vocabulary, spread):
    rows = 256 if device.type == "cuda" else 4
    return (torch.randn(rows, vocabulary) * spread).to(device), torch.randint(-(2**63), 2**63 - 1, (rows,)).to(device)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize(("vocabulary", "spread"), [(33, 1), (9001, 0.5), (9001, 4)])
def test_it_draws_the_references_tokens(device, vocabulary, spread, settings):
    logits, keys = inputs(device, vocabulary, spread)
    logits[0, 20:] = -torch.inf
    torch.testing.assert_close(sampling.sample(logits, keys, *settings), reference.sample(logits, keys, *settings))


@pytest.mark.parametrize("settings", [(0, None, 1.0), (5, 7, 1.0), (1, None, 0.01)], ids=str)
def test_of_equal_logits_the_lower_tokens_pass_the_cut(device, settings):
    logits, keys = inputs(device, 2000, 1)
    logits = logits.round().clamp_max(1)
    untied = logits - torch.arange(2000, device=device) * 2.0**-22
    assert torch.equal(
        sampling.sample(logits.bfloat16(), keys, *settings)[0], reference.sample(untied, keys, *settings)[0]
    )


@pytest.mark.parametrize("settings", SETTINGS[:5], ids=str)
def test_a_row_that_overflowed_gives_nan_and_a_token_that_can_be_fed(device, settings):
    logits, keys = inputs(device, 300, 1)
    logits[0], logits[1, 7], logits[2, 299] = torch.nan, torch.nan, torch.inf
    tokens, logprobs = sampling.sample(logits, keys, *settings)
    assert logprobs.isnan().tolist() == [row < 3 for row in range(len(keys))]
    assert 0 <= tokens.min() <= tokens.max() < 300
