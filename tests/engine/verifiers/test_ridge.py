import io

import numpy as np
import pytest

from branchwise.engine.verifiers import ridge


@pytest.mark.parametrize("batch_rows", [1, 7, 512])
def test_the_fit_is_least_squares_with_a_penalty_and_ignores_constant_features(batch_rows, monkeypatch):
    monkeypatch.setattr(ridge, "_BATCH_ROWS", batch_rows)
    monkeypatch.setattr(ridge, "_PENALTIES", (0.5,))
    random = np.random.default_rng(0)
    features = random.normal(size=(200, 6)) * [1, 10, 0.1, 1, 1, 100] + 3
    targets = (features[:, 0] - 10 * features[:, 2] + random.normal(size=200) > -27).astype(float)
    constants = np.tile(random.normal(size=20) * 1000, (200, 1))
    fitter = ridge.Ridge(io.BytesIO(), centering=0)
    for number, table in enumerate(np.split(np.column_stack([np.ones(200), features, constants, targets]), 50)):
        fitter.add(table, number % 5)
    found = fitter.fit().whole.weight

    rows = np.vstack([features - features.mean(0), np.diag(features.std(0) * np.sqrt(0.5 * 200))])
    expected = np.linalg.lstsq(rows, np.concatenate([targets - targets.mean(), np.zeros(6)]), rcond=None)[0]
    assert found[0] > 0
    assert found[:6] / found[0] == pytest.approx(expected / expected[0], rel=1e-4)
    assert np.abs(found[6:] * constants[0]).max() < 1e-3
