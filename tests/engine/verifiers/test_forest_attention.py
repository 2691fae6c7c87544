from random import Random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from branchwise.engine.verifiers.training import attention


def forest(*runs):
    """Each run is its first token's parent, and its length."""
    parents = []
    for parent, length in runs:
        parents += [parent, *range(len(parents), len(parents) + length - 1)]
    return parents


FORESTS = {
    "one token": [-1],
    "one path": forest((-1, 30)),
    "long and short branches of two roots": forest((-1, 5), (2, 20), (3, 3), (22, 12), (-1, 11), (24, 30), (41, 2)),
    "random": [Random(token).randrange(-1, token) for token in range(50)],
}


@pytest.mark.parametrize("block", [8, attention.BLOCK])
@pytest.mark.parametrize("parents", FORESTS.values(), ids=FORESTS)
def test_values_and_gradients_are_those_of_a_dense_mask_of_ancestors(monkeypatch, parents, block):
    monkeypatch.setattr(attention, "BLOCK", block)
    sees = torch.eye(len(parents), dtype=torch.bool)
    for token, parent in enumerate(parents):
        if parent >= 0:
            sees[token] |= sees[parent]
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, len(parents), 8, requires_grad=True) for heads in (4, 2, 2)]
    tokens = attention.Forest(parents, torch.device("cpu"))

    found = tokens.attend(*inputs, 0.3)
    expected = scaled_dot_product_attention(*inputs, sees, scale=0.3, enable_gqa=True)
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, upstream) for output in (found, expected)))
    assert torch.equal(tokens.positions, sees.sum(1) - 1)
