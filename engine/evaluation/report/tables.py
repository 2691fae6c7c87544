"""The report's tables, as text."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from branchwise.engine.errors import InputError
from branchwise.engine.evaluation.comparison import Evaluation, difference
from branchwise.engine.evaluation.report.text import visible


class Cell(NamedTuple):
    text: str = "\N{EN DASH}"
    note: str = ""  # in small print below the text
    tone: str = ""  # a CSS class


class Table(NamedTuple):
    header: list[Cell]
    rows: list[list[Cell]]  # one for each run


def results(runs: Sequence[Evaluation]) -> Table:
    summaries = [run.summary for run in runs]
    columns = {Cell("Accuracy", "95% interval"): [_accuracy(summary) for summary in summaries]}
    if any("cross_validated_accuracy" in summary for summary in summaries):
        columns[Cell("Cross-validated", "95% interval")] = [_accuracy(s, "cross_validated_accuracy") for s in summaries]
    columns[Cell("Constant answer", "and the run is")] = [_constant(run) for run in runs]
    if len(runs) > 1:
        gains = [_gain(run, runs[0]) for run in runs[1:]]
        columns[Cell("Difference", "points, paired")] = [Cell("baseline", tone="quiet"), *gains]
    k = _common_k(summaries)
    columns |= {
        Cell("Unanswered", "problems"): [Cell(f"{s['unanswered_problems']:,}") for s in summaries],
        Cell("Unfinished", "problems"): [Cell(f"{s['unfinished_problems']:,}") for s in summaries],
        Cell("Failed", "too long"): [Cell(f"{s['failed_problems']:,}") for s in summaries],
        Cell("Tokens", "a problem"): [Cell(f"{s['generated_tokens'] / s['problems']:,.0f}") for s in summaries],
        Cell("GFLOP", "a problem"): [_gigaflops(summary) for summary in summaries],
        Cell(f"pass@{k}", "by guessing"): [_pass_at(summary, k) for summary in summaries],
        Cell("Latency", "median; p90, p99"): [_latency(summary) for summary in summaries],
        Cell("Peak pages", "if unshared"): [_pages(summary) for summary in summaries],
    }
    return Table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])


def by_difficulty(runs: Sequence[Evaluation]) -> Table:
    found = [run.summary.get("by_difficulty", {}) for run in runs]
    names = list(dict.fromkeys(name for levels in found for name in levels))
    rows = [[_level(levels[name]) if name in levels else Cell() for name in names] for levels in found]
    return Table([Cell(visible(name, 60)) for name in names], rows)


def pass_at(runs: Sequence[Evaluation]) -> Table:
    ks = sorted({k for run in runs for k in run.summary["pass_at"]}, key=int)
    return Table(
        [Cell(f"pass@{k}", "by guessing") for k in ks], [[_pass_at(run.summary, k) for k in ks] for run in runs]
    )


def _accuracy(figures: Mapping[str, Any], name: str = "accuracy") -> Cell:
    if name not in figures:
        return Cell()
    interval = f"{100 * figures[f'{name}_low']:.1f} to {100 * figures[f'{name}_high']:.1f}"
    return Cell(f"{figures[name]:.1%}", interval, "strong")


def _constant(run: Evaluation) -> Cell:
    verdict = run.against_constant
    note = "within noise" if verdict == "doubtful" else verdict
    return Cell(f"{run.summary['constant_accuracy']:.1%}", note, "" if verdict == "better" else "worse")


def _level(figures: Mapping[str, Any]) -> Cell:
    cell, problems = _accuracy(figures), figures["problems"]
    cost = "" if figures["flops"] is None else f" at {_gigaflops(figures).text} GFLOP"
    return cell._replace(note=f"{cell.note}; {problems:,}{cost}")


def _gigaflops(figures: Mapping[str, Any]) -> Cell:
    return Cell() if figures["flops"] is None else Cell(_figure(figures["flops"] / figures["problems"] / 1e9))


def _gain(run: Evaluation, baseline: Evaluation) -> Cell:
    try:
        found = difference(run, baseline)
    except InputError:  # a sweep may cross data sets
        return Cell("not paired", "other problems", "quiet")
    value, low, high = (f"{100 * share:+.1f}" for share in found.gain)
    tone = "" if found.verdict == "within noise" else found.verdict
    return Cell(f"{value}, {found.verdict}", f"{low} to {high}, p = {found.p_value:.2g}", tone)


def _common_k(summaries: Sequence[Mapping[str, Any]]) -> str:
    """Returns the highest k that all the runs with several attempts have."""
    highest = [max(map(int, summary["pass_at"]), default=1) for summary in summaries]
    return str(min((k for k in highest if k > 1), default=1))


def _pass_at(summary: Mapping[str, Any], k: str) -> Cell:
    rates, guessing = summary["pass_at"], summary["guessing_pass_at"]
    return Cell(f"{rates[k]:.1%}", f"{guessing[k]:.1%}") if k in rates else Cell()


def _latency(summary: Mapping[str, Any]) -> Cell:
    if summary.get("reused_problems"):
        return Cell("replayed", tone="quiet")
    if summary.get("latency_p50") is None:
        return Cell()
    median, *tail = (_figure(summary[f"latency_p{percentile}"]) for percentile in (50, 90, 99))
    return Cell(f"{median} s", ", ".join(tail) + (f"; {load} at once" if (load := summary.get("concurrency")) else ""))


def _pages(summary: Mapping[str, Any]) -> Cell:
    if summary.get("peak_pages") is None:
        return Cell()
    return Cell(f"{summary['peak_pages']:,}", f"{summary['unshared_pages']:,}")


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"
