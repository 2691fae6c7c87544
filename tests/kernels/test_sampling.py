import pytest
import torch

from branchwise.kernels import cpu
from branchwise.kernels.sampling import sample

PROBABILITIES = torch.tensor([0.1, 0.4, 0.2, 0.3])


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1.0, None, 1.0, [1, 4, 2, 3]),
        (0.5, None, 1.0, [1, 16, 4, 9]),
        (1.0, 2, 1.0, [0, 4, 0, 3]),
        (1.0, None, 0.75, [0, 4, 2, 3]),
        (1.0, 3, 0.75, [0, 4, 0, 3]),
        (0.0, 40, 1.0, [0, 1, 0, 0]),
    ],
)
def test_tokens_follow_the_truncated_distribution(temperature, top_k, top_p, weights):
    tokens, logprobs = sample(PROBABILITIES.log().expand(40000, 4), torch.arange(40000), temperature, top_k, top_p)
    expected = torch.tensor(weights) / sum(weights)
    torch.testing.assert_close(tokens.bincount(minlength=4) / 40000, expected, atol=0.01, rtol=0)
    torch.testing.assert_close(logprobs, PROBABILITIES.log()[tokens])


def test_the_shortcut_for_large_vocabularies_draws_the_same_tokens():
    logits, keys = torch.randn(50, 8192, generator=torch.manual_seed(0)), torch.arange(50)
    logits[:, 100:130] += 3  # many candidates in one block
    ragged = torch.nn.functional.pad(logits, (0, 1), value=-torch.inf)  # no whole number of blocks
    torch.testing.assert_close(sample(logits, keys, 5.0, 40, 1.0), sample(ragged, keys, 5.0, 40, 1.0))


@pytest.mark.parametrize("settings", [(0.7, 40, 1.0), (2.0, 100, 0.8), (0.0, None, 1.0), (1.0, None, 0.9), (1.0, 1, 1)])
@pytest.mark.parametrize("vocabulary", [7, 5003])
def test_the_cpu_sampler_draws_what_the_reference_does(settings, vocabulary):
    logits, keys = 4 * torch.randn(200, vocabulary, generator=torch.manual_seed(0)), torch.arange(200)
    logits[0, 2:], logits[1] = -torch.inf, logits[1].sort().values
    torch.testing.assert_close(cpu.sample(logits, keys, *settings), sample(logits, keys, *settings))
    logits[5, 3] = logits[6] = torch.nan
    assert cpu.sample(logits, keys, *settings)[1].isnan().nonzero().flatten().tolist() == [5, 6]


def test_a_draw_depends_on_all_of_its_key_and_not_on_the_batch():
    logits, keys = torch.zeros(64, 1000), torch.arange(64) << 40
    tokens = sample(logits, keys, 1.0, None, 1.0)[0]
    assert torch.equal(sample(logits[:5], keys[10:15], 1.0, None, 1.0)[0], tokens[10:15])
    assert len(tokens.unique()) > 55
