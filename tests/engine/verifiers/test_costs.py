import pytest

from branchwise.engine import BestOfN, Judge, Math, Strategy, load_verifier
from support.fakes import scripted_engine
from support.models import tiny_engine
from support.reward_models import save_trl


@pytest.mark.parametrize("kind", ["prm", "judge"])
def test_a_verifiers_flops_do_not_depend_on_what_its_cache_holds(tiny, tmp_path, kind):
    verifier = load_verifier(save_trl(tmp_path)) if kind == "prm" else Judge(tiny_engine(tiny).generator)
    question, strategy = "Ann has 3 bags of 4 pears. " * 4, Strategy(BestOfN(3), verifier, task=Math())
    cold, warm = (scripted_engine(["She has 12.\nSo 12", "So 7"]).solve(question, strategy).usage for _ in range(2))
    assert warm.scored_tokens < cold.scored_tokens
    assert warm.flops == cold.flops
