import asyncio

import pytest

from branchwise.engine import Beam, BestOfN, Greedy, InputError, KVConfig, Strategy, VerifierConfig, load_verifier
from branchwise.engine.verifiers.formats import FORMATS
from branchwise.engine.verifiers.labels.labelled import Labelled
from branchwise.engine.verifiers.offline import score_solutions
from support.fakes import scripted_engine
from support.models import tiny_engine
from support.reward_models import save_format, save_trl

QUESTION = "Ann has 3 bags with 4 pears in each, and eats 5 of them. How many pears has she left?"
SOLUTIONS = ["She has 12.\nThen 7 are left.\nSo 7", "She has 12.\nThen 17.\nSo 17", "Add 3.\nSo 3"]


def load(folder, kind=None, pages=512, page_size=16, **options):
    return load_verifier(
        folder, VerifierConfig(devices="cpu", kv=KVConfig(pages, page_size=page_size), **options), kind
    )


def solution(steps):
    return Labelled(QUESTION, tuple(steps), (None,) * len(steps))


def paths(result):
    """The steps that lead to each node."""
    texts = {step.path: step.text.strip() for step in result.tree}
    return {step: [texts[step.path[: at + 1]] for at in range(len(step.path))] for step in result.tree}


@pytest.mark.parametrize("name", FORMATS)
def test_incremental_scores_equal_a_whole_pass_and_each_token_is_read_once(tmp_path, name):
    whole_pass = save_format(tmp_path, name)
    verifier = load(tmp_path, format=None if name in ("trl", "qwen") else name)
    result = scripted_engine(SOLUTIONS).solve(QUESTION, Strategy(BestOfN(5), verifier))
    for step, steps in paths(result).items():
        assert step.score == pytest.approx(whole_pass(QUESTION, steps)[-1], abs=1e-4)
    assert len({round(step.score, 3) for step in result.tree}) > 3
    assert verifier.runtime.cache.used_pages == 0

    verifier.forget()
    path = scripted_engine(SOLUTIONS).solve(QUESTION, Strategy(Greedy(), verifier))
    assert path.usage.scored_tokens == len(verifier.encode(QUESTION, SOLUTIONS[0].split("\n")))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("trl", {"architecture": "gemma2", "sliding_window": 6}),
        ("rlhflow", {"architecture": "cohere"}),  # which scales its logits
        ("rlhflow", {"architecture": "granite", "logits_scaling": 2.0}),
    ],
)
def test_a_reward_model_of_any_family_gives_transformers_scores(tmp_path, name, options):
    whole_pass, steps = save_format(tmp_path, name, **options), SOLUTIONS[0].split("\n")
    (scored,) = score_solutions(load(tmp_path, format=name, dtype="float32"), None, [solution(steps)])
    assert scored.step_scores == pytest.approx(whole_pass(QUESTION, steps), abs=1e-4)


def test_a_depth_8_beam_reads_each_distinct_step_once_which_is_5_times_fewer_than_rereading(tmp_path):
    # On pages so large that none fills, so that the prefix index has no part in it.
    verifier, names = (
        load(save_trl(tmp_path), page_size=256),
        [f"{letter}{digit}" for letter in "abcd" for digit in "12"],
    )
    engine = scripted_engine(["\n".join(f"{name} step {depth}" for depth in range(8)) for name in names])
    result = engine.solve(QUESTION, Strategy(Beam(restart=False), verifier, budget=1000))
    assert len(result.steps) == 8
    distinct = set(map(tuple, paths(result).values()))
    assert len(distinct) < len(result.tree)
    in_tree = len(verifier.encode(QUESTION, [])) + sum(len(steps[-1]) + 1 for steps in distinct)
    assert result.usage.scored_tokens == in_tree
    assert sum(len(verifier.encode(QUESTION, steps)) for steps in paths(result).values()) >= 5 * in_tree


def test_a_step_that_comes_again_later_is_not_read_again(tmp_path):
    async def grow(verifier):
        async with scripted_engine(SOLUTIONS[:1]).tree(QUESTION, Strategy(Greedy(), verifier)) as tree:
            first, cost = await tree.rollout(tree.root), verifier.cost(tree.root)
            second = await tree.rollout(tree.root)
            assert verifier.cost(tree.root) == cost
            return [[step.score for step in end.steps()] for end in (first, second)]

    first, second = asyncio.run(grow(load(save_trl(tmp_path), page_size=256)))
    assert first == second
    assert len(set(first)) == 3


def test_a_step_that_comes_again_shares_its_kv_with_the_first(tmp_path):
    verifier, (step, second, _) = load(save_trl(tmp_path), page_size=256), SOLUTIONS[0].split("\n")

    async def grow():
        async with scripted_engine(SOLUTIONS[:1]).tree(QUESTION, Strategy(Greedy(), verifier)) as tree:
            await tree.expand(tree.root, 1)
            [again] = await tree.expand(tree.root, 1)
            [child] = await tree.expand(again, 1)
            return child.score, verifier.cost(tree.root)[0]

    score, read = asyncio.run(grow())
    assert read == len(verifier.encode(QUESTION, [step, second])) == verifier.runtime.executor.rows
    assert score == scripted_engine(SOLUTIONS).solve(QUESTION, Strategy(Greedy(), load(tmp_path))).steps[1].score


def test_a_trace_scores_the_same_alone_beside_a_long_one_and_in_a_tight_pool(tmp_path):
    short, long = solution(["a", "b"]), solution(["c" * 50] * 9)
    alone = score_solutions(load(save_trl(tmp_path)), None, [short])
    for pages in (512, 35):
        assert score_solutions(load(tmp_path, pages=pages), None, [long, short, long])[1] == alone[0]


def test_steps_beyond_the_verifiers_context_are_flagged(tmp_path):
    verifier = load(save_trl(tmp_path), context=len(QUESTION) + 20)
    result = scripted_engine(SOLUTIONS).solve(QUESTION, Strategy(Greedy(), verifier))
    assert [step.score is None for step in result.steps] == [False, True, True]
    assert (result.answer, result.unscored_steps) == ("7", 2)


def test_an_orm_scores_finished_solutions_only(tmp_path):
    verifier = load(save_trl(tmp_path), "orm")
    result = scripted_engine(SOLUTIONS).solve(QUESTION, Strategy(Greedy(), verifier))
    assert [step.score is None for step in result.steps] == [True, True, False]
    with pytest.raises(InputError, match="search=best_of_n"):
        Strategy(Beam(), verifier)


@pytest.mark.parametrize(("stored", "named"), [("trl", "qwen"), ("trl", "rlhflow"), ("rlhflow", "skywork")])
def test_a_head_that_does_not_fit_the_named_format_is_refused(tmp_path, stored, named):
    save_format(tmp_path, stored)
    with pytest.raises(InputError, match=f"does not fit the format {named}"):
        load(tmp_path, format=named)


@pytest.mark.parametrize("setting", [{"dtype": "float8"}, {"devices": "cuda:99"}, {"quantize": "int4"}])
def test_a_wrong_setting_is_named_as_the_verifiers(tmp_path, setting):
    with pytest.raises(InputError, match=rf"^verifier\.{next(iter(setting))}"):
        load_verifier(save_trl(tmp_path), VerifierConfig(**setting))


def test_rlhflow_takes_the_mean_and_skywork_reads_the_blank_line_between_steps(tmp_path, tiny):
    save_format(tmp_path, "rlhflow")
    assert load_verifier(tmp_path, VerifierConfig("rlhflow")).aggregation == "mean"
    tokenizer = tiny_engine(tiny).generator.tokenizer
    assert tokenizer.decode(FORMATS["skywork"].layout(tokenizer, "q", ["a", "b"], "\n\n")) == "<|start|>q\na\n\nb\n"
