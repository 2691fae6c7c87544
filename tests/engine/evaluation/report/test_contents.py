"""What goes into a report, and how much of it."""

import json
import re
import tracemalloc
from dataclasses import replace

import pytest

from branchwise.engine import BestOfN, Greedy, InputError
from branchwise.engine.evaluation.report import Source, chart, sample, tables, write_report
from branchwise.engine.evaluation.report.trees import view
from branchwise.engine.kv import TreeCache
from branchwise.engine.statistics import proportion
from support.reports import read_rows, rewrite, searched, step


@pytest.fixture
def beam(tmp_path):
    return searched(tmp_path / "beam")


def first_rows(source):
    return read_rows(source.folder / "predictions.jsonl")[0], read_rows(source.folder / "trees.jsonl")[0]


def test_the_chosen_path_spells_the_response_even_where_the_row_does_not_name_it(beam):
    prediction, tree = first_rows(beam)
    for row in (prediction, {key: value for key, value in prediction.items() if key != "chosen"}):
        _, *nodes = view(row, tree["nodes"], 4, 400)["nodes"]
        assert "".join(node["text"] for node in nodes if node["chosen"]) == "add them\nso 7"


@pytest.mark.parametrize("page_size", [1, 4, 16])
def test_calculated_pages_are_those_of_a_cache_that_holds_every_path(beam, page_size):
    prediction, tree = first_rows(beam)
    cache, branches = TreeCache(1000, page_size), {}
    for node in [step((), prediction["prompt_tokens"]), *tree["nodes"]]:
        path = tuple(node["path"])
        branch = branches[path] = cache.fork(branches[path[:-1]]) if path else cache.add([])
        fed = node["tokens"] - (node["stop"] != "separator")
        cache.append(branch, [len(branches)] * fed)
        assert cache.reserve(branch, fed)
    leaves = [branch.pages for branch in branches.values() if not branch.children]
    expected = {"shared": len(set().union(*leaves)), "unshared": sum(map(len, leaves))}
    assert view(prediction, tree["nodes"], page_size, 400)["pages"] == expected
    assert expected["shared"] < expected["unshared"] or page_size > prediction["prompt_tokens"]


def test_a_tree_that_is_cut_keeps_its_chosen_path_and_counts_the_rest(beam):
    nodes = [step(path) for n in range(10) for path in ((n,), (n, 0), (n, 0, 0))]
    found = view(first_rows(beam)[0] | {"chosen": [9, 0, 0]}, nodes, 4, 5)
    assert [(node["parent"], node["chosen"], node["cut"]) for node in found["nodes"]] == [
        (None, True, 7),
        (0, False, 1),
        (0, False, 1),
        (0, True, 0),
        (3, True, 0),
        (4, True, 0),
    ]
    assert (found["steps"], found["nodes"][0]["paths"]) == (30, 10)


def test_runs_show_the_same_problems_and_first_one_that_they_differ_on(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "MAX_PROBLEMS", 4)
    first, second = searched(tmp_path / "a"), searched(tmp_path / "b")
    second.evaluation.correct["p5"] = True
    assert [[tree["id"] for tree in trees] for trees in sample.sample([first, second])] == [
        ["p5", "p0", "p1", "p2"]
    ] * 2


def test_huge_trees_stay_within_the_size_limit(beam, tmp_path):
    nodes = [step((n,), text="<é" * 1500) for n in range(500)]
    rewrite(beam.folder / "trees.jsonl", lambda row: {"nodes": nodes})
    rewrite(beam.folder / "predictions.jsonl", lambda row: {"chosen": [499]})
    write_report(tmp_path / "report.html", "huge", [beam, beam])
    page = (tmp_path / "report.html").read_text()
    assert sample.MAX_BYTES / 2 < len(page.encode()) < sample.MAX_BYTES + 60_000
    for run in json.loads(re.search(r'id="data">(.*?)</script>', page)[1])["runs"]:
        assert len(run["trees"]) >= 3
        assert run["trees"][0]["nodes"][-1]["chosen"]
        assert run["trees"][0]["nodes"][-1]["text"].endswith("[1,000 more characters]")


def test_memory_does_not_grow_with_the_problems(beam, tmp_path):
    def peak(problems):
        folder = tmp_path / str(problems)
        folder.mkdir()
        for name, row in zip(("predictions.jsonl", "trees.jsonl"), first_rows(beam), strict=True):
            (folder / name).write_text("".join(json.dumps(row | {"id": str(n)}) + "\n" for n in range(problems)))
        source = Source.unpublished(folder, "many", beam.evaluation.summary)
        tracemalloc.start()
        try:
            write_report(folder / "report.html", "many", [source])
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few = peak(100)
    assert peak(3000) < 1.2 * few


def test_seeds_are_one_point_and_do_not_count_as_more_problems(beam):
    run = beam.evaluation
    other = replace(run, summary=run.summary | {"strategy": "mixed"})
    opposite = replace(other, correct=run.correct | {"p1": True})
    free = replace(run, summary=run.summary | {"strategy": "free", "flops": 0})
    same, mixed = chart.series([run, run, other, opposite, free])
    assert [(point["value"], point["low"], point["high"]) for point in same["points"]] == [proportion(3, 6)]
    assert [(point["runs"], point["value"]) for point in mixed["points"]] == [(2, pytest.approx(3.5 / 6))]


def test_the_table_pairs_what_it_can_and_leaves_out_what_was_not_measured(tmp_path):
    baseline = searched(tmp_path / "greedy", Greedy(), problems=20).evaluation
    unmeasured = dict.fromkeys(("latency_p50", "latency_p90", "latency_p99", "peak_pages", "unshared_pages"))
    better = replace(baseline, correct=dict.fromkeys(baseline.correct, True), summary=baseline.summary | unmeasured)
    header, rows = tables.results([baseline, better, searched(tmp_path / "other").evaluation])
    columns = {title.text: [row[place].text for row in rows] for place, title in enumerate(header)}
    assert columns["Difference"] == ["baseline", "+50.0, better", "not paired"]
    assert columns["Latency"][1] == columns["Peak pages"][1] == tables.Cell().text
    assert columns["Peak pages"][0] == str(baseline.summary["peak_pages"])


def test_the_pass_at_column_has_one_k_and_says_what_guessing_gets(tmp_path):
    searches = {"greedy": Greedy(), "four": BestOfN(4), "eight": BestOfN(8)}
    header, rows = tables.results([searched(tmp_path / name, each).evaluation for name, each in searches.items()])
    column = [row[[cell.text for cell in header].index("pass@4")] for row in rows]
    assert [cell.note for cell in column] == ["", *[f"{1 - (3 / 5) ** 4:.1%}"] * 2]


def test_missing_trees_are_left_out_and_damaged_ones_are_named(beam):
    path = beam.folder / "trees.jsonl"
    lines = path.read_text().splitlines(keepends=True)
    for text in ("".join(lines[:-1]), "".join(reversed(lines)), "".join(["{\n", *lines[1:]])):
        path.write_text(text)
        with pytest.raises(InputError, match=r"trees\.jsonl of beam is damaged"):
            sample.sample([beam])
    path.unlink()
    assert sample.sample([beam]) == [[]]
