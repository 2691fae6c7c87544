from dataclasses import replace

import pytest

from branchwise.engine.evaluation.comparison import Evaluation
from branchwise.engine.evaluation.decision import Limits
from branchwise.engine.evaluation.recommendation import recommend
from branchwise.engine.evaluation.report import write_report
from branchwise.engine.statistics import proportion
from support.reports import HOSTILE, searched


def run(right, gflop, constant=0.1):
    _, low, high = proportion(right, 100)
    summary = {"data_digest": "d", "accuracy_low": low, "accuracy_high": high, "constant_accuracy": constant}
    summary |= {"flops": gflop and gflop * 1e11, "generated_tokens": 1000 * right, "latency_p90": right / 10}
    return Evaluation("run", summary, {str(number): number < right for number in range(100)})


RUNS = {"greedy": run(40, 10), "search": run(60, 50)}


@pytest.mark.parametrize(
    ("limits", "best", "verdict"),
    [
        (Limits(), "search", "Use search."),
        (Limits(max_gflop=49), "greedy", "Use greedy."),
        (Limits(max_latency=5), "greedy", "Use greedy."),
        (Limits(max_tokens=599), "greedy", "Use greedy."),
        (Limits(max_gflop=50, max_tokens=600), "search", "Use search."),
        (Limits(max_tokens=399), None, "Nothing fits the limit of 399 tokens a problem."),
    ],
)
def test_the_most_accurate_run_within_every_limit_is_recommended(limits, best, verdict):
    found = recommend(RUNS, limits)
    assert (found.best, found.sentences[0]) == (best, verdict)


def test_a_run_that_was_chosen_elsewhere_stands_beside_the_others():
    sentences = recommend(RUNS, Limits(), "greedy").sentences
    assert sentences[0] == "Use greedy."
    assert "Against search (60.0% for 50.0 GFLOP and 600 tokens a problem), that is -20.0 points" in sentences[3]


def test_nothing_is_recommended_that_does_not_beat_the_constant_answer():
    found = recommend({"served": run(40, None, constant=0.5)}, Limits())
    assert found.best is None
    assert "for 400 tokens a problem" in found.sentences[2]


def test_a_name_stays_text_in_the_report_and_in_markdown(tmp_path):
    found = recommend({f"{HOSTILE}\n![](http://x)": RUNS["greedy"]}, Limits())
    found = replace(found, table=[["candidate"], [HOSTILE]], notes=[HOSTILE])
    assert all(line.startswith("    ") for line in found.markdown().split("\n") if line)
    write_report(tmp_path / "report.html", "title", [searched(tmp_path / "run")], found)
    page = (tmp_path / "report.html").read_text()
    assert "<img" not in page
    assert page.index("Use &lt;/script&gt;") < page.index("Accuracy against compute")
