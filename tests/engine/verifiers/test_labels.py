import asyncio
from dataclasses import replace

import pytest

from branchwise.engine import BestOfN, InputError, Math, Sampling, Strategy
from branchwise.engine.data.readers import read_rows
from branchwise.engine.problem import Problem, family
from branchwise.engine.verifiers.holdout import choose_gate, training_families
from branchwise.engine.verifiers.labels.first_error import by_reference
from branchwise.engine.verifiers.labels.labelled import write_labels
from branchwise.engine.verifiers.labels.methods import Labelling, label_problem
from branchwise.engine.verifiers.labels.reading import parse_labels, read_labels
from branchwise.engine.verifiers.labels.sampling import labelling_strategy, sample_labels
from branchwise.engine.verifiers.labels.survey import survey
from support.evaluation import evaluate, graded_by
from support.fakes import Rule, scripted_engine
from support.labels import learnable, write_rows

PROBLEM = Problem("0", "?", "7")
FORK = ["a\nb\ngood\nso 7", "a\nb\nbad\nworse\nso 0"]
STRATEGY = labelling_strategy(Sampling(), 0, Math())
TRL = {"prompt": "q", "completions": ["a", "b"], "labels": [True, False]}


def labelled(method):
    engine = scripted_engine(FORK)
    rows = asyncio.run(label_problem(engine, PROBLEM, Labelling(method, 8, 40), STRATEGY))
    return {row.correct: row for row in rows}, engine.generator.runtime.executor.sampled


def test_monte_carlo_values_are_the_share_of_right_rollouts():
    rows, _ = labelled("monte_carlo")
    assert rows[False].values == pytest.approx((0.5, 0.5, 0, 0, 0), abs=0.25)
    assert (rows[True].values[2:], rows[False].labels) == ((1, 1), (True, True, False, False, False))


def test_bisection_finds_the_first_wrong_step_for_fewer_tokens():
    rows, tokens = labelled("first_error")
    assert (rows[False].labels, rows[True].labels) == ((True, True, False, None, None), (True,) * 4)
    assert tokens < labelled("monte_carlo")[1] / 2


def test_bisection_with_one_rollout_runs_it():
    rows = asyncio.run(label_problem(scripted_engine(FORK), PROBLEM, Labelling("first_error", 30, 1), STRATEGY))
    assert any(row.labels[0] for row in rows if not row.correct)


def test_a_users_own_grader_decides_sampled_labels_and_those_from_an_evaluations_trees(tmp_path):
    def grader(problem, response):
        return "worse" in response

    sampled = sample_labels(scripted_engine(FORK), [PROBLEM], Labelling(), graded_by(STRATEGY, grader), tmp_path / "db")
    evaluate(scripted_engine(FORK), [PROBLEM], Strategy(BestOfN(8)), tmp_path, grader=grader)
    for rows in (sampled(), read_labels(tmp_path / "trees.jsonl")):
        assert {(row.steps[-1], row.correct) for row in rows} == {("so 0", True), ("so 7", False)}


def test_labelling_resumes_and_its_file_says_where_the_labels_came_from(tmp_path):
    problems = [replace(PROBLEM, question=f"q{number}") for number in range(4)]

    def label(count, journal):
        engine = scripted_engine(FORK)
        source = sample_labels(engine, problems[:count], Labelling(), STRATEGY, tmp_path / journal)
        return list(source()), engine.generator.runtime.executor.sampled

    (_, first), (resumed, rest), (whole, total) = label(3, "cut"), label(4, "cut"), label(4, "whole")
    assert (resumed, first + rest) == (whole, total)
    write_labels(tmp_path / "labels.jsonl", whole)
    assert list(read_labels(tmp_path / "labels.jsonl")) == whole
    assert {"source": "model-labelled", "generator": "scripted"}.items() <= whole[0].to_row().items()


def test_a_search_tree_gives_labels_for_free(tmp_path):
    async def shared_start(tree):
        (step,) = await tree.expand(tree.root, 1)
        await asyncio.gather(*(tree.rollout(step) for _ in range(8)))

    evaluate(scripted_engine(FORK), [PROBLEM], Strategy(shared_start), tmp_path)
    rows = list(read_labels(tmp_path / "trees.jsonl"))
    share = sum(row.correct for row in rows) / 8
    assert 0 < share < 1
    assert all(row.values[0] == share and row.correct == (row.steps[-1] == "so 7") for row in rows)


def rated(*ratings):
    return [{"text": text, "rating": rating} for text, rating in zip("ab", ratings, strict=False)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (TRL, [(("a", "b"), (True, False))]),
        ({**TRL, "labels": [1, "FALSE"]}, [(("a", "b"), (True, False))]),
        ({"problem": "q", "steps": ["a", "b", "c"], "label": 1}, [(("a", "b", "c"), (True, False, None))]),
        (
            {
                "input": "q Step 1: a \u043a\u0438\nStep 2: 1 - 1 \u043a\u0438",
                "label": "q Step 1: a +\nStep 2: 1 - 1 -",
            },
            [(("a", "1 - 1"), (True, False))],
        ),
        (
            {
                "question": {"problem": "q"},
                "label": {
                    "steps": [
                        {"completions": rated(1, -1), "chosen_completion": 0},
                        {"completions": rated(None), "chosen_completion": None, "human_completion": {"text": "c"}},
                    ]
                },
            },
            [(("b",), (False,)), (("a", "c"), (True, True))],
        ),
    ],
    ids=["trl", "typed", "processbench", "math-shepherd", "prm800k"],
)
def test_formats_are_told_apart_by_content(tmp_path, row, expected):
    rows = read_labels(write_rows(tmp_path / "labels", [row]))
    assert [(found.question, found.steps, found.labels) for found in rows] == [("q", *pair) for pair in expected]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": [True]}, "line 2.*2 steps and 1 labels"),
        ({"labels": [True, "maybe"]}, "line 2.*neither true nor false"),
        ({"completions": "ab"}, "line 2.*not a list"),
        ({"format_version": 2}, "upgrade"),
    ],
)
def test_a_bad_row_is_named(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        list(read_labels(write_rows(tmp_path / "labels", [TRL, TRL | change])))


def test_labels_all_of_one_class_are_refused():
    with pytest.raises(InputError, match="0 wrong steps"):
        survey(row for row in learnable(4) if row.correct)


def test_the_gate_holds_nothing_that_is_or_was_trained_on(tmp_path):
    rows = learnable(20)
    families = survey(rows).families
    spoiled = set(sorted(families)[:10])
    for given in (None, write_rows(tmp_path / "gate", rows[:60])):
        gate = choose_gate(rows.__iter__, families, 0.5, given, spoiled)
        assert gate
        assert not {family(row.question) for row in gate} & (spoiled | training_families(families, gate))


@pytest.mark.parametrize(
    "name",
    [
        "processbench/gsm8k.json",
        "prm800k/phase1_test.jsonl",
        "prm800k/samples_prm800k.jsonl",
        "prm800k/prm800k-phase2-train-example.jsonl",
        "math_shepherd/samples_math-shepherd.jsonl",
    ],
)
def test_public_label_files_load_as_they_are(public_data, name):
    rows = list(read_rows(public_data / name))
    assert sum(bool(parse_labels(row)) for row in rows) >= 0.95 * len(rows)  # a labeller may give up before step 1
    assert survey(read_labels(public_data / name)).kind == "step"


def labels_of(engine, method, judge=None, solutions=12):
    problem, strategy = (
        Problem("1", "Ann has 3 and gets 4, twice.", "11"),
        labelling_strategy(Sampling(), 0, Math(), (), judge),
    )
    return asyncio.run(label_problem(engine, problem, Labelling(method, solutions), strategy))


def test_corruption_breaks_one_equation_of_a_right_solution_and_labels_up_to_it():
    right = "Start.", "So 3 + 4 = 7.", "Then 7 + 4 = 11.", "The answer is 11."
    rows = labels_of(scripted_engine(["\n".join(right)]), "corruption")
    assert [row.labels for row in rows if row.correct] == [(True,) * 4] * 12
    broken = [row for row in rows if not row.correct]
    assert {row.labels for row in broken} == {(True, False), (True, True, False)}  # the script ends where it is left
    for row in broken:
        *before, wrong = row.steps
        assert tuple(before) == right[: len(before)]
        assert not right[len(before)].startswith(wrong)
        assert wrong.rpartition(" ")[2] not in ("3", "4", "7", "11", "+")


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (["3 + 4 = 7", "7 + 4 = 12", "So 12"], [1, 0, None]),
        (["3 + 4 = 7", "It is 7"], [1, 0]),
        (["x = 2 * 4 + 3 = 11", "1,000 + 4 = $1,004.00", "So 9"], [1, 1, 0]),
    ],
)
def test_a_reference_blames_the_first_step_with_a_result_that_it_lacks(steps, expected):
    assert by_reference(steps, ["3 + 4 = 7, 7 + 4 = 11", "1004"]) == expected


def test_right_samples_are_the_reference_for_wrong_ones_and_a_few_get_a_broken_copy():
    right, wrong = "So 3 + 4 = 7.\nThen 7 + 4 = 11.\nIt is 11.", "So 3 + 4 = 7.\nAnd 7 * 4 = 28.\nIt is 28."
    problem, labelling = Problem("1", "Ann has 3 and gets 4, twice.", "11"), Labelling("reference", 12, corruptions=2)
    rows = asyncio.run(label_problem(scripted_engine([right, wrong]), problem, labelling, STRATEGY))
    assert {(row.correct, row.labels) for row in rows[:12]} == {(True, (True,) * 3), (False, (True, False, None))}
    assert [(row.correct, False in row.labels) for row in rows[12:]] == [(None, True)] * 2


def test_a_judge_labels_steps_up_to_the_first_that_it_doubts():
    judge = Rule(lambda node: 0.2 if "slip" in node.text else 0.9)
    (row,) = labels_of(scripted_engine(["a\nslip\nSo 11"]), "judge", judge, solutions=1)
    assert (row.kind, row.labels, row.values, row.correct) == ("step", (True, False, None), (0.9, 0.2, None), True)


@pytest.mark.model
def test_a_real_model_goes_on_from_a_broken_step_in_its_own_words(smol):
    problem = Problem("1", "A box holds 5 pens. Tom puts 3 more pens in it. How many pens are in the box now?", "8")
    strategy = labelling_strategy(Sampling(), 0, Math(), (20,))
    rows = asyncio.run(label_problem(smol, problem, Labelling("corruption", 8), strategy))
    broken = [row for row in rows if False in row.labels]
    assert any(row.finished and row.labels[-1] is None for row in broken)
    assert all(len(row.encodings) == len(row.steps) and not row.correct for row in broken)
