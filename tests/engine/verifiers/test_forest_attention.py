from random import Random

import pytest
import torch

from branchwise.engine.verifiers.training import attention
from branchwise.kernels.operations import AttentionOptions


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


@pytest.mark.parametrize(("window", "cap", "has_sinks"), [(None, None, False), (26, None, False), (3, 2.0, True)])
@pytest.mark.parametrize("block", [8, attention.BLOCK])
@pytest.mark.parametrize("parents", FORESTS.values(), ids=FORESTS)
def test_values_and_gradients_are_those_of_a_dense_mask_of_ancestors(
    monkeypatch, parents, block, window, cap, has_sinks
):
    monkeypatch.setattr(attention, "BLOCK", block)
    monkeypatch.setattr(attention, "SHORT_BLOCK", 5)
    sees = torch.eye(len(parents), dtype=torch.bool)
    for token, parent in enumerate(parents):
        if parent >= 0:
            sees[token] |= sees[parent]
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, len(parents), 8, requires_grad=True) for heads in (4, 2, 2)]
    tokens = attention.Forest(parents, torch.device("cpu"))
    inputs += [sinks := torch.randn(4, requires_grad=True)] if has_sinks else []

    found = tokens.attend(*inputs[:3], AttentionOptions(0.3, window, cap, sinks if has_sinks else None))
    keys, values = (each.repeat_interleave(2, 1) for each in inputs[1:3])
    scores, near = 0.3 * inputs[0] @ keys.mT, sees.sum(1)[:, None] - sees.sum(1) < (window or 99)
    weights = (cap * (scores / cap).tanh() if cap else scores).exp() * (sees & near)
    expected = weights / (weights.sum(3, keepdim=True) + (sinks.exp()[:, None, None] if has_sinks else 0)) @ values
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, upstream) for output in (found, expected)))
    assert torch.equal(tokens.positions, sees.sum(1) - 1)
