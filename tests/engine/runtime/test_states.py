from random import Random

import torch

from branchwise.engine.runtime.states import Block, States


def test_kept_states_keep_their_values_and_give_their_rows_back():
    rng, states, known = Random(0), States(), []
    for number in range(300):
        hidden = torch.arange(4.0)[:, None] + 4 * number + 1
        block = Block(hidden, {(1,): -hidden[:, None]} if number % 3 else {})
        known += [((block, row), float(hidden[row]), bool(block.features)) for row in range(4)]
        for state, value, has_features in rng.sample(known, 4):
            features = rng.random() < 0.7
            known.append((states.keep(state, features), value, has_features and features))
        known = rng.sample(known, min(len(known), 20))
        if number % 2:
            own, values, pooled = zip(*known, strict=True)
            assert states.hidden(own).flatten().tolist() == list(values)
            found = states.features([*own, None], (1,), hidden[:, None]).flatten().tolist()
            assert found == [*(-value * has for value, has in zip(values, pooled, strict=True)), 0]
    assert all(len(table.hidden) <= 64 for table in states._tables.values())
