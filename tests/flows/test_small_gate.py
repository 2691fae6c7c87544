import pytest

from branchwise.flows.config.compose import compose_all
from branchwise.flows.config.settings import Settings
from branchwise.flows.train_prm import labels


@pytest.mark.parametrize(("overrides", "warnings"), [([], 0), (["train.problems=20"], 1)])
def test_too_few_problems_for_the_gate_are_said_before_any_sampling(overrides, warnings, monkeypatch):
    said = []
    monkeypatch.setattr(labels.log, "warning", lambda message, *_: said.append(message))
    labels.warn_of_small_gate(Settings.parse(compose_all(overrides)[0]))
    assert ["too few problems" in message for message in said] == [True] * warnings
